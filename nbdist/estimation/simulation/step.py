"""One steady AdamW step of a workload, and what it holds at its peak."""

from collections import Counter
from contextlib import nullcontext
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import UnsupportedOperatorException

from nbdist.errors import NbdistError
from nbdist.estimation.simulation.fakes import NEEDS_DATA, MostlyFake, cuda_kernels, tensors_in
from nbdist.estimation.simulation.ledger import Ledger, local
from nbdist.estimation.simulation.model import build_on_meta, linear_layers, make_batch, materialise
from nbdist.estimation.workload import Peak, Workload

PARTS = (
    "frozen parameters",
    "trainable parameters",
    "buffers",
    "gathered parameters",
    "gradients",
    "gradient buckets",
    "optimizer state",
    "activations",
    "temporaries",
)

BROADCAST_BUCKET = 250 * 2**20

# As bitsandbytes stores them: 4 bits and a float32 scale for every 64 weights, or 8 bits.
BYTES_PER_WEIGHT = {"4bit": 1 / 2 + 4 / 64, "8bit": 1.0}


def simulate(workload: Workload) -> Peak:
    model = build_on_meta(workload)
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    counts = model.num_parameters(), sum(weight.numel() for weight in trainable)
    if workload.sharded:
        _shard(model, workload.nproc)
    try:
        parts, phase = _train(model, workload)
    except NEEDS_DATA as error:
        raise NbdistError(
            f"{workload.model} decides its shapes from its weights' values (in {error.func}), "
            "which fake tensors lack; bisect the real run instead."
        ) from error
    except UnsupportedOperatorException as error:
        raise NbdistError(
            f"torch {torch.__version__} cannot run {error.func} on fake tensors; estimate with a "
            "newer torch, or bisect the real run."
        ) from error
    if workload.nproc > 1 and not workload.sharded:
        # DDP does not run on fake tensors. Its buckets hold one more copy of the gradients.
        parts["gradient buckets"] = sum(weight.nbytes for weight in trainable)
    if workload.quantize:
        _quantize(parts, model, BYTES_PER_WEIGHT[workload.quantize])
    if workload.nproc > 1 and not workload.sharded and not workload.quantize:
        at_start = _first_broadcast(model, parts)
        if at_start.total() > parts.total():
            parts, phase = at_start, "DDP's first broadcast"
    return Peak({part: parts[part] for part in PARTS if parts[part]}, phase, *counts)


def _train(model: Any, workload: Workload) -> tuple[Counter[str], str]:
    ledger, on_cuda = Ledger(), workload.device == "cuda"
    with MostlyFake(), ledger.recording(), cuda_kernels() if on_cuda else nullcontext():
        if workload.sharded:
            model.to_empty(device="cpu")
        else:
            materialise(model)
        trainable = [weight for weight in model.parameters() if weight.requires_grad]
        ledger.label("frozen parameters", model.parameters())
        ledger.label("trainable parameters", trainable)
        ledger.label("buffers", model.buffers())
        optimizer = _adamw_with_state(trainable, foreach=on_cuda)
        ledger.label("optimizer state", tensors_in(list(optimizer.state.values())))

        ledger.phase = "forward"
        loss = model(**make_batch(model.config, workload)).loss
        ledger.phase = "backward"
        loss.backward()
        ledger.label("gradients", tensors_in([weight.grad for weight in trainable]))
        ledger.phase = "the optimizer step"
        optimizer.step()
    return ledger.peak()


def _adamw_with_state(weights: list[torch.Tensor], *, foreach: bool) -> torch.optim.AdamW:
    """Every step but the first finds the state already there."""
    optimizer = torch.optim.AdamW(weights, foreach=foreach)
    for weight in weights:
        moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[weight] = {"step": torch.zeros(()), **moments}
    return optimizer


def _shard(model: Any, nproc: int) -> None:
    """FSDP2 with a unit per transformer block, as rank 0 of a group that sends nothing."""
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=nproc, store=FakeStore())
    mesh = dist.device_mesh.init_device_mesh("cpu", (nproc,))
    for block in _blocks(model):
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)


def _blocks(module: torch.nn.Module) -> list[torch.nn.Module]:
    if isinstance(module, torch.nn.ModuleList):
        return list(module)
    return [block for child in module.children() for block in _blocks(child)]


def _first_broadcast(model: Any, parts: Counter[str]) -> Counter[str]:
    """DDP begins by sending the weights in flat copies, two at a time. Little else may be held."""
    copies = [0]
    for weight in model.parameters():
        if copies[-1] >= BROADCAST_BUCKET:
            copies.append(0)
        copies[-1] += weight.nbytes
    lasting = {part: parts[part] for part in PARTS[:3]}
    return Counter({**lasting, "temporaries": max(map(sum, pairwise([0, *copies])))})


def _quantize(parts: Counter[str], model: Any, bytes_per_weight: float) -> None:
    """Shrink the frozen linear layers, and allow for the largest being expanded to multiply."""
    frozen = [layer.weight for _, layer in linear_layers(model) if not layer.weight.requires_grad]
    for shard in map(local, frozen):
        parts["frozen parameters"] -= shard.nbytes - round(shard.numel() * bytes_per_weight)
    parts["temporaries"] += max((weight.nbytes for weight in frozen), default=0)
