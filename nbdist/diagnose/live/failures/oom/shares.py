"""Who held a GPU when torch's allocator refused a rank. The shares add up to the whole."""

from dataclasses import dataclass, replace

from nbdist.common.units import size
from nbdist.common.wording import joined
from nbdist.diagnose.live.failures.oom.figures import Figures
from nbdist.diagnose.shared.memory import Occupancy
from nbdist.protocol.devices import CUDA_CONTEXT_BYTES

ROUNDING = 16 * 2**20  # torch's message gives four figures, each to a hundredth of a GiB


@dataclass(frozen=True)
class Shares:
    name: str  # of the GPU
    total: int
    free: int
    tensors: int
    cache: int
    context: int
    measured: bool  # else `context` is assumed, and only its sum with `others` is known
    others_name: str
    sharers: int = 1  # ranks that are on this GPU on purpose
    partners: int = 0  # what the others of those hold

    @property
    def own(self) -> int:
        return self.tensors + self.cache + self.context

    @property
    def others(self) -> int:
        return max(0, self.total - self.free - self.own - self.partners)

    @property
    def capacity(self) -> int:
        """For tensors, if the rank had the GPU to itself, or an equal share of it."""
        return self.total // self.sharers - self.context

    def of_the_gpu(self) -> str:
        rest = {"context": self.context, self.others_name: self.others}
        if not self.measured:
            rest = {f"context and {self.others_name}": self.context + self.others}
        ours = {"tensors": self.tensors, "cache": self.cache}
        parts = _listed({**ours, **rest, "the ranks that share it": self.partners})
        return f"{size(self.free)} free. Of the {size(self.total)} of {self.name}, {parts}"

    def of_the_limit(self, limit: int) -> str:
        left = max(0, limit - self.tensors - self.cache)
        parts = _listed({"tensors": self.tensors, "cache": self.cache})
        return f"{size(left)} left. Of the {size(limit)} limit, {parts}"


def shares_of(figures: Figures, seen: Occupancy | None, *, sharing: bool) -> Shares | None:
    """None if the error lacks its figures. `sharing` is for `--share-gpu`."""
    total, free = figures.total, figures.free
    tensors, cache = figures.allocated, figures.unused or 0
    if total is None or free is None or tensors is None:
        return None
    outside = max(0, total - free - tensors - cache)
    # The error's own figure is of that very moment. NVML's may be from before the last allocations.
    process = figures.process or 0
    if not process and seen:
        process = seen.own or 0
    measured = process > tensors + cache
    if measured:
        context = process - tensors - cache
    else:
        context = CUDA_CONTEXT_BYTES
    alone = seen is not None and seen.own is not None and not (seen.peers or seen.strangers)
    if outside - context < ROUNDING or (alone and not measured):
        context, measured = outside, measured or alone
    name = f"GPU {seen.gpu.index}" if seen else "its GPU"
    if seen and seen.peers and not seen.strangers:
        others_name = "other ranks"
    else:
        others_name = "other processes"
    shares = Shares(name, total, free, tensors, cache, context, measured, others_name)
    if not sharing:
        return shares
    # Ranks grow together, so NVML's figure for them is too old. That for other processes is not.
    strangers = 0
    sharers = 1
    if seen:
        strangers = sum(process.used or 0 for process in seen.strangers)
        sharers += len(seen.peers)
    partners = max(0, shares.others - strangers)
    return replace(shares, sharers=sharers, partners=partners, others_name="other processes")


def _listed(parts: dict[str, int]) -> str:
    """Write `tensors took 1.3 GiB, cache 250 MiB and context 256 MiB`."""
    (name, count), *rest = parts.items()
    words = [f"{name} took {size(count)}", *(f"{n} {size(held)}" for n, held in rest if held)]
    return joined(words)
