"""How a launch's memory can be filled on purpose, with no harm to others."""

from collections.abc import Set
from dataclasses import replace

from nbdist.errors import NbdistError
from nbdist.launching import LaunchSpec, shared_environment
from nbdist.machine.host import host_memory
from nbdist.machine.inventory import take_inventory
from nbdist.machine.visibility import visible_gpus
from nbdist.protocol.records import KERNEL, Gpu
from nbdist.protocol.trials import WITHIN_WHAT_IS_FREE

IDLE_GPU = 2**30  # a driver and a desktop take less than this


def unlimited_ranks(spec: LaunchSpec) -> list[int]:
    limits = spec.options.memory_limits
    return [] if None in limits else [rank for rank in range(spec.nproc) if rank not in limits]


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
    if spec.device != "cuda" or spec.remote is not None:
        return ()
    env = shared_environment(spec)
    visible = visible_gpus(env.get("CUDA_VISIBLE_DEVICES"), take_inventory(env).gpus).gpus
    return tuple(
        f"GPU {gpu.index} is also used by {holder}, {WITHIN_WHAT_IS_FREE}"
        for gpu in visible[: spec.nproc]
        if (holder := _holder(gpu, ours))
    )


def beside_others(spec: LaunchSpec) -> LaunchSpec:
    """Filling a shared card could kill the other job, so a trial stops short of that."""
    notices = neighbours(spec)
    return replace(spec, leave_room=bool(notices), notices=(*spec.notices, *notices))


def _holder(gpu: Gpu, ours: Set[int]) -> str | None:
    others = [process for process in gpu.processes or () if process.pid not in ours]
    if others:
        return ", ".join(KERNEL if p.command == KERNEL else f"pid {p.pid}" for p in others)
    unseen = not ours and (gpu.used or 0) > IDLE_GPU
    return "a process that NVML does not list" if unseen else None
