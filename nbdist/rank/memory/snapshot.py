"""Takes stock of a rank's tensors: from the counter's ledger, or else from what Python can see."""

from collections.abc import Set
from typing import TYPE_CHECKING

from torch.nn.parallel import DistributedDataParallel

from nbdist.protocol.memory import Breakdown
from nbdist.rank.memory.breakdowns import breakdown
from nbdist.rank.memory.labels import Labeller, module_paths, visible_tensors
from nbdist.rank.memory.live_storages import Block
from nbdist.rank.memory.training_state import Training

if TYPE_CHECKING:
    from nbdist.rank.memory.counter import Counter


class MemorySnapshot:
    def __init__(
        self, device: str, counter: "Counter | None", buckets: Set[tuple[int, int]], overhead: int
    ) -> None:
        """`overhead` is the most that the CUDA allocator holds for workspaces and rounding."""
        if counter is not None:
            counter.settle()
        self.training = Training()
        if counter:
            self._ledger = counter.ledger
        else:
            self._ledger = visible_tensors(device, buckets)
        self._tracked, self._overhead = counter is not None, overhead
        Labeller(self._ledger, device).label_all(self.training)
        self._paths = module_paths(self.training)

    def now(self, position: str, allocated: int | None) -> Breakdown:
        with self._ledger.lock:
            return self.of(position, self._ledger.now(), allocated)

    def at_peak(self, allocated: int | None) -> Breakdown:
        with self._ledger.lock:
            return self.of(self._ledger.peak_position, self._ledger.at_peak(), allocated)

    def of(self, position: str, blocks: list[Block], allocated: int | None) -> Breakdown:
        """`allocated` is the CUDA allocator's total, which has more than the blocks."""
        rest = max(0, (allocated or 0) - sum(block.size for block in blocks))
        return breakdown(position, [*blocks, *self._unseen(rest, blocks)], self._paths)

    def _unseen(self, rest: int, blocks: list[Block]) -> list[Block]:
        """Of what Python cannot see, all but the activations can be worked out."""
        if self._tracked:
            return [Block(rest, "workspaces and rounding")]
        seen = sum(block.size for block in blocks if block.part == "DDP and FSDP buffers")
        buckets = min(rest, max(0, self._bucket_bytes() - seen))
        overhead = min(rest - buckets, self._overhead)
        return [
            Block(buckets, "DDP and FSDP buffers"),
            Block(overhead, "workspaces and rounding"),
            Block(rest - buckets - overhead, "activations and temporaries"),
        ]

    def _bucket_bytes(self) -> int:
        """DDP's copy of the gradients, unless the gradients are views of it."""
        return sum(
            weight.nbytes
            for wrapper in self.training.of(DistributedDataParallel)
            if "reducer" in vars(wrapper)  # else it ran out before it had made them
            for weight in wrapper.parameters()
            if weight.requires_grad
            if weight.grad is None or not wrapper.gradient_as_bucket_view
        )
