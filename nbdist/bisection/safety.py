"""How a launch's memory can be filled on purpose, with no harm to others."""

from collections.abc import Mapping, Set
from dataclasses import replace

from nbdist.common.wording import name_ranks
from nbdist.errors import NbdistError
from nbdist.launching import LaunchSpec, shared_environment
from nbdist.launching.sharing import place_of
from nbdist.machine.host import host_memory
from nbdist.machine.inventory import take_inventory
from nbdist.machine.visibility import visible_gpus
from nbdist.protocol.devices import CUDA_CONTEXT_BYTES
from nbdist.protocol.records import KERNEL, Gpu, RankMemory
from nbdist.protocol.trials import LEFT_TO_OTHERS, WITHIN_WHAT_IS_FREE

IDLE_GPU = 2**30  # a driver and a desktop take less than this
EQUAL_SHARES = (
    "The ranks share GPUs, so each that has no limit gets an equal part of what is free. "
    "With a GPU for each rank, more would fit."
)


def unlimited_ranks(spec: LaunchSpec) -> list[int]:
    limits = spec.options.memory_limits
    if None in limits:
        return []
    return [rank for rank in range(spec.nproc) if rank not in limits]


def capped(spec: LaunchSpec) -> LaunchSpec:
    """On the CPU, every rank gets a limit. Those that were given none share half the free RAM."""
    if spec.remote is not None:  # only its nodes know what they have
        return replace(spec, remote=replace(spec.remote, fills_memory=True))
    if spec.device == "cuda" or not (unlimited := unlimited_ranks(spec)):
        return spec
    if not spec.options.memory_limits:
        raise NbdistError(
            "CPU ranks would exhaust this machine's RAM before they ran out, so give them a "
            "limit, as in --memory-limit 2GiB."
        )
    share = host_memory().free // (2 * len(unlimited))
    limits = {None: share, **spec.options.memory_limits}
    return replace(spec, options=replace(spec.options, memory_limits=limits))


def neighbours(spec: LaunchSpec, *, ours: Set[int] = frozenset()) -> tuple[str, ...]:
    """A notice for each of the launch's GPUs that others use. `ours` are the pids of live ranks."""
    return tuple(
        f"GPU {gpu.index} is also used by {holder}, {WITHIN_WHAT_IS_FREE}"
        for gpu in _gpus_of(spec)
        if (holder := _holder(gpu, ours))
    )


def beside_others(spec: LaunchSpec) -> LaunchSpec:
    """Filling a shared card could kill the other job, so a trial stops short of that."""
    notices = neighbours(spec)
    spec = replace(spec, leave_room=bool(notices), notices=(*spec.notices, *notices))
    if shares := equal_shares(spec, {}):
        limits = spec.options.memory_limits | shares
        options = replace(spec.options, memory_limits=limits)
        return replace(spec, options=options, notices=(*spec.notices, EQUAL_SHARES))
    return spec


def equal_shares(spec: LaunchSpec, held: Mapping[int, RankMemory]) -> dict[int, int]:
    """Limits for the unlimited ranks that share a GPU. Else the fastest would take all of it.

    `held` has the ranks that are alive.
    """
    if not spec.shared_gpus or not unlimited_ranks(spec):
        return {}
    shares: dict[int, int] = {}
    for index, gpu in enumerate(_gpus_of(spec)):
        ranks = [rank for rank in range(spec.nproc) if place_of(spec, rank).local_rank == index]
        memories = {rank: held.get(rank, RankMemory()) for rank in ranks}
        shares |= _divide(gpu, memories, spec.options.memory_limits)
    return shares


def _divide(
    gpu: Gpu, ranks: Mapping[int, RankMemory], limits: Mapping[int | None, int]
) -> dict[int, int]:
    """Each keeps its tensors. The rest is divided, less the contexts to come and the limits."""
    if gpu.free is None or gpu.used is None:
        return {}
    tensors = {rank: memory.allocated or 0 for rank, memory in ranks.items()}
    reserved = sum(memory.reserved or 0 for memory in ranks.values())
    spare = gpu.free + reserved - sum(tensors.values())
    spare -= int(LEFT_TO_OTHERS * max(0, gpu.used - reserved))
    contexts = CUDA_CONTEXT_BYTES * sum(not memory.reserved for memory in ranks.values())
    spare -= min(contexts, spare * 3 // 4)  # an assumed size must not leave nothing
    spare -= sum(max(0, limits[rank] - tensors[rank]) for rank in ranks if rank in limits)
    unlimited = [rank for rank in ranks if rank not in limits]
    if unlimited and spare < len(unlimited):
        raise NbdistError(
            f"GPU {gpu.index} has no memory left for {name_ranks(unlimited)}: lower "
            "--memory-limit, or launch fewer ranks."
        )
    return {rank: tensors[rank] + spare // len(unlimited) for rank in unlimited}


def _gpus_of(spec: LaunchSpec) -> tuple[Gpu, ...]:
    """Those of a launch on this machine, cuda:0 first."""
    if spec.device != "cuda" or not spec.on_this_machine:
        return ()
    env = shared_environment(spec)
    visible = visible_gpus(env.get("CUDA_VISIBLE_DEVICES"), take_inventory(env).gpus)
    return visible.gpus[: spec.nproc]


def _holder(gpu: Gpu, ours: Set[int]) -> str | None:
    others = [process for process in gpu.processes or () if process.pid not in ours]
    if others:
        return ", ".join(KERNEL if p.command == KERNEL else f"pid {p.pid}" for p in others)
    unseen = not ours and (gpu.used or 0) > IDLE_GPU
    if not unseen:
        return None
    return "a process that NVML does not list"
