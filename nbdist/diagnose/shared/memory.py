"""What `%dist_memory` and the verdicts both work out: who holds a GPU, and what grows."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from nbdist.common.units import size
from nbdist.protocol.devices import CUDA_CONTEXT_BYTES
from nbdist.protocol.memory import Allocator, Growth
from nbdist.protocol.records import KERNEL, Gpu, GpuProcess
from nbdist.state import RankState, RunState


@dataclass(frozen=True)
class Occupancy:
    """One GPU, from the side of one rank."""

    gpu: Gpu
    own: int | None  # the rank's whole process; None if NVML does not say
    peers: dict[int, int] = field(default_factory=dict)  # our other ranks, and their bytes
    strangers: tuple[GpuProcess, ...] = ()  # the largest first


def occupancy(state: RunState, rank: RankState, uuid: str | None) -> Occupancy | None:
    """None if NVML does not show this GPU."""
    node = state.nodes.get(rank.node)
    gpu = None
    if node and node.sample:
        gpu = _find(node.sample.gpus, uuid)
    if node is None or gpu is None:
        return None
    ours: dict[int, int] = {}
    strangers = []
    for process in sorted(gpu.processes or (), key=lambda process: -(process.used or 0)):
        if process.rank is None:
            strangers.append(process)
        elif process.used is not None:
            ours[process.rank] = ours.get(process.rank, 0) + process.used
    own = ours.pop(rank.rank, None)
    for other in state.ranks:
        if other is not rank and other.alive and other.memory.gpu == uuid and other.memory.reserved:
            ours.setdefault(other.rank, other.memory.reserved + CUDA_CONTEXT_BYTES)
    return Occupancy(gpu, own, ours, tuple(strangers))


def beside_tensors(state: RunState, rank: RankState, torch: Allocator) -> dict[str, int | None]:
    """With the rank's tensors, these add up to the last entry. None cannot be read."""
    cache = torch.reserved - torch.allocated
    seen = occupancy(state, rank, torch.gpu)
    if seen is None or seen.gpu.total is None or seen.gpu.free is None:
        return {
            "cache": cache,
            "context": None,
            "other processes": None,
            "all of torch's": torch.reserved,
        }
    # NVML's reading is a moment older than the rank's, so free memory takes up the difference.
    total, used = seen.gpu.total, seen.gpu.total - seen.gpu.free
    rest: dict[str, int] = {"context and other processes": max(0, used - torch.reserved)}
    if seen.own is not None:
        peers = {}
        if seen.peers:
            peers = {"our other ranks": sum(seen.peers.values())}
        others = max(0, used - seen.own - sum(peers.values()))
        rest = {"context": max(0, seen.own - torch.reserved), **peers, "other processes": others}
    free = max(0, total - torch.reserved - sum(rest.values()))
    return {"cache": cache, **rest, "free": free, "all of the GPU": total}


def use_gpus(indices: Sequence[int], *, by_bus: bool) -> str:
    """The advice to move. `by_bus` is for unlike GPUs, of which CUDA counts the fastest first."""
    order = ""
    if by_bus:
        order = "--env CUDA_DEVICE_ORDER=PCI_BUS_ID "
    chosen = f"--env CUDA_VISIBLE_DEVICES={','.join(map(str, indices))}"
    return f"Use the GPUs that are free: launch with `-n {len(indices)} {order}{chosen}`."


def ways_to_free(holders: Sequence[GpuProcess]) -> list[str]:
    """How to get back what these processes hold. There are none if NVML does not list them."""
    fixes = []
    if any(process.command == KERNEL for process in holders):
        fixes.append(
            f"Restart {KERNEL} and keep it off the GPUs, or `del` its tensors and call "
            "`torch.cuda.empty_cache()`, which frees all but its context."
        )
    pids = dict.fromkeys(str(process.pid) for process in holders if process.command != KERNEL)
    if pids or not holders:
        if pids:
            who = f"pid {', '.join(pids)}"
        else:
            who = "what `nvidia-smi` lists on the host"
        fixes.append(f"Wait for {who} to end, or stop it if it is yours.")
    return fixes


def name_holders(holders: Sequence[GpuProcess]) -> str:
    """Write `another process holds`."""
    if len({process.pid for process in holders}) > 1:
        return "other processes hold"
    if holders and holders[0].command == KERNEL:
        return f"{KERNEL} holds"
    return "another process holds"


def describe_holder(process: GpuProcess, who: str | None) -> str:
    amount = "an unknown amount" if process.used is None else size(process.used)
    return f"pid {process.pid} ({who or 'not visible from here'}) holds {amount}"


def _find(gpus: Sequence[Gpu], uuid: str | None) -> Gpu | None:
    return next((gpu for gpu in gpus if uuid and gpu.uuid == uuid), None)


def describe_growth(growth: Growth) -> str:
    text = f"Memory grew by {size(growth.size / growth.steps)} a step for {growth.steps} steps"
    if growth.kept_at is not None:
        graph = ""
        if growth.graph:
            graph = " along with their autograd graphs"
        return f"{text}: {growth.kept_at} keeps tensors{graph}, in `{growth.kept_at.code}`"
    if growth.made_at is not None:
        return f"{text}: what {growth.made_at} makes is kept, in `{growth.made_at.code}`"
    return text


def growth_fix(growth: Growth) -> str:
    if growth.kept_at:
        place = f"At {growth.kept_at}, keep"
    else:
        place = "From step to step, keep"
    return f"{place} a number (`.item()`) or nothing instead of the tensor"
