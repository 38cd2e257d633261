"""Verdicts on a GPU whose memory went to somebody else: another process, or our other ranks."""

from collections.abc import Sequence

from nbdist.common.units import size
from nbdist.common.wording import name_ranks
from nbdist.diagnose.live.failures.case import Case, Explanation
from nbdist.diagnose.live.failures.oom.advice import offer_a_search
from nbdist.diagnose.live.failures.oom.savings import OomFacts
from nbdist.diagnose.shared.memory import (
    Occupancy,
    describe_holder,
    name_holders,
    use_gpus,
    ways_to_free,
)
from nbdist.diagnose.shared.oom import SURELY
from nbdist.protocol.devices import CUDA_CONTEXT_BYTES
from nbdist.protocol.records import Gpu, GpuProcess

IDLE = 0.05

NO_SMALLER_BATCH = "A smaller batch will not fix this."


def blame_other_processes(
    case: Case, seen: Occupancy | None, held: int, total: int, facts: OomFacts | None
) -> Explanation:
    """`held` is what is neither free nor this rank's. `facts` are the rank's in what is left."""
    batch_matters = facts is not None and facts.batch_matters
    if seen is not None and not case.state.shares_gpus and sum(seen.peers.values()) >= held / 2:
        return _piling(case, seen, batch_matters=batch_matters)
    name = "its GPU"
    strangers: Sequence[GpuProcess] = ()
    if seen:
        name = f"GPU {seen.gpu.index}"
        strangers = _strangers(case, seen)[:3]
    evidence = [_describe(process, _older(case, seen)) for process in strangers]
    if not strangers:
        evidence.append("NVML does not show which process that is, as is usual in a container")
    # A step that ran out part of the way may need any amount more, unless another rank shows it.
    proven = held >= SURELY * total and not batch_matters
    if peak := _peak_elsewhere(case):
        evidence.append(f"The other ranks got through a backward with a peak of {size(peak)}")
        proven = proven or (bool(strangers) and peak < total - CUDA_CONTEXT_BYTES)
    fixes = [*_move(case, seen), *ways_to_free(strangers)]
    if batch_matters and not proven:
        evidence.append(f"Whether this batch would fit in all of {name} is not known")
    if batch_matters:
        fixes.append(f"Or lower the batch size to what is free. {offer_a_search(case)}".rstrip())
    else:
        fixes[-1] += f" {NO_SMALLER_BATCH}"
    return Explanation(
        "gpu-occupied",
        f"ran out of memory because {name_holders(strangers)} {size(held)} of {name}.",
        evidence,
        fixes,
        "proven" if proven else "likely",
        kind=(case.rank.node, name),
    )


def _piling(case: Case, seen: Occupancy, *, batch_matters: bool) -> Explanation:
    sharers = sorted([case.rank.rank, *seen.peers])
    name, theirs = f"GPU {seen.gpu.index}", sum(seen.peers.values())
    evidence = [f"rank {rank} holds {size(held)} of {name}" for rank, held in seen.peers.items()]
    if len(_gpus(case)) > 1:
        fix = (
            "Call `torch.cuda.set_device(local_rank)` before anything touches CUDA, and load "
            'checkpoints with `map_location="cpu"`'
        )
    else:
        fix = "This machine has one GPU, so run one rank on it"
    freed = f"{fix}: that frees {size(theirs)}."
    if not batch_matters:
        freed += f" {NO_SMALLER_BATCH}"
    return Explanation(
        "gpu-occupied",
        f"shared {name} with rank {sharers[0]}, and its memory ran out.",
        evidence[:8],
        [freed],
        ranks=sharers[1:],
        where=case.where,
        kind=name_ranks(sharers),
    )


def _gpus(case: Case, *, at_launch: bool = False) -> tuple[Gpu, ...]:
    node = case.state.nodes.get(case.rank.node)
    if node is None:
        return ()
    sample = node.first_sample if at_launch else node.sample
    return sample.gpus if sample else ()


def _older(case: Case, seen: Occupancy | None) -> tuple[GpuProcess, ...]:
    same = [gpu for gpu in _gpus(case, at_launch=True) if seen and gpu.uuid == seen.gpu.uuid]
    return tuple(p for gpu in same for p in gpu.processes or () if p.rank is None)


def _strangers(case: Case, seen: Occupancy) -> tuple[GpuProcess, ...]:
    """The holder may have gone since."""
    return seen.strangers or _older(case, seen)


def _describe(process: GpuProcess, older: tuple[GpuProcess, ...]) -> str:
    since = ""
    if process.pid in {p.pid for p in older}:
        since = ", and was there before the launch"
    return describe_holder(process, process.command) + since


def _peak_elsewhere(case: Case) -> int | None:
    """Of the ranks that got further on GPUs of their own, and through a whole backward."""
    done = len(case.rank.completed)
    ahead = [
        rank
        for rank in case.state.ranks
        if rank.failure is None and len(rank.completed) > done
        if "first_backward" in rank.completed
    ]
    return max((rank.memory.peak or 0 for rank in ahead), default=None)


def _move(case: Case, seen: Occupancy | None) -> list[str]:
    gpus = _gpus(case, at_launch=True)
    free = [
        gpu.index
        for gpu in gpus
        if gpu.total and gpu.used is not None and gpu.used < IDLE * gpu.total
        if seen and gpu.uuid != seen.gpu.uuid
    ][: sum(rank.node == case.rank.node for rank in case.state.ranks)]
    if free:
        return [use_gpus(free, by_bus=len({gpu.name for gpu in gpus}) > 1)]
    return []
