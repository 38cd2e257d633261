"""Tells the kinds of out-of-memory error apart."""

from collections.abc import Sequence
from dataclasses import replace

from nbdist.common.units import size
from nbdist.diagnose.live.failures.case import Case, Explanation, chain
from nbdist.diagnose.live.failures.oom.figures import Figures, figures_of
from nbdist.diagnose.live.failures.oom.other_processes import blame_other_processes
from nbdist.diagnose.live.failures.oom.own import facts_of, fragmentation, own_tensors
from nbdist.diagnose.live.failures.oom.savings import OomFacts
from nbdist.diagnose.live.failures.oom.shares import Shares, shares_of
from nbdist.diagnose.shared.memory import Occupancy, occupancy
from nbdist.diagnose.shared.oom import is_fragmented, others_hold_much
from nbdist.protocol.devices import CUDA_CONTEXT_BYTES
from nbdist.protocol.memory import OutOfMemory
from nbdist.protocol.records import Error, Gpu

NEARLY_FULL = 0.1  # of a GPU is free


def out_of_memory(case: Case) -> Explanation | None:
    figures = _figures(case.error)
    if figures is None:
        return None
    if figures.refuser == "host":
        return _host(case, figures)
    if figures.refuser == "driver":
        return _driver(case)
    if figures.refuser == "allocator":
        return _allocator(case, figures)
    limit, held = case.rank.memory.limit, None
    if limit and figures.allocated:
        held = f"{size(figures.allocated)} of the {size(limit)} limit on tensor bytes in use"
    return own_tensors(case, figures, limit, held)


def facts_on(case: Case, capacity: int | None, note: OutOfMemory | None = None) -> OomFacts | None:
    """For a search to advise from. `note` is for an error in a cell."""
    figures = _figures(case.error)
    if figures is None:
        return None
    return facts_of(case, figures, capacity, note)


def _allocator(case: Case, figures: Figures) -> Explanation:
    seen, wanted, limit = _occupancy(case), figures.wanted or 0, case.rank.memory.limit
    shares = _shares(case, figures, seen)
    if shares is None:
        return replace(own_tensors(case, figures, None, None), confidence="likely")
    needed = shares.tensors + shares.cache + wanted
    if limit is not None and limit < shares.capacity and needed > 0.99 * limit:
        return _own_memory(case, figures, limit, shares.of_the_limit(limit))
    room = shares.capacity - shares.others // shares.sharers
    crowded = others_hold_much(shares.others, shares.total)
    if crowded and not _too_large_alone(case, figures, shares):
        found = blame_other_processes(
            case, seen, shares.others, shares.total, facts_of(case, figures, room)
        )
        asked = f"It asked for {size(wanted)} more with {shares.of_the_gpu()}"
        return replace(found, evidence=[asked, *found.evidence])
    found = _own_memory(case, figures, shares.capacity, shares.of_the_gpu())
    if not crowded:
        return found
    alone = f"It would not fit if it had all of {shares.name}, either"
    return replace(found, evidence=[*found.evidence, alone])


def _own_memory(case: Case, figures: Figures, capacity: int, held: str) -> Explanation:
    if is_fragmented(figures.unused or 0, capacity):
        return fragmentation(case, figures, capacity, held)
    return own_tensors(case, figures, capacity, held)


def _too_large_alone(case: Case, figures: Figures, shares: Shares) -> bool:
    """By this rank's own figures, or by another rank that ran out of as much on an unshared GPU."""
    facts = facts_of(case, figures, shares.capacity)
    fixed = facts.fixed if facts else 0
    if max(shares.tensors + (figures.wanted or 0), fixed) > shares.capacity:
        return True
    for rank in case.state.ranks:
        if rank.failure is None or (theirs := _figures(rank.failure.error)) is None:
            continue
        other = _shares(case, theirs, occupancy(case.state, rank, rank.memory.gpu))
        if other and other.tensors + other.cache + (theirs.wanted or 0) > shares.capacity:
            return True
    return False


def _driver(case: Case) -> Explanation:
    """The driver gives no figures, so NVML's must do."""
    refused = "The CUDA driver refused the memory, and not torch's allocator"
    reserved = case.rank.memory.reserved or 0
    seen, certain = _refusing_gpu(case)
    total = free = None
    if seen:
        total, free = seen.gpu.total, seen.gpu.free
    if seen is None or not total or free is None:
        if "first_forward" in case.rank.completed:
            cause = "device-oom"
        else:
            cause = "gpu-occupied"
        evidence = [refused, "NVML does not show who holds the GPU"]
        return Explanation(cause, "ran out of GPU memory.", evidence, confidence="likely")
    if seen.gpu.uuid != case.rank.memory.gpu:
        reserved = 0
    own = seen.own or (reserved and reserved + CUDA_CONTEXT_BYTES)
    partners = 0
    if case.state.shares_gpus:
        partners = sum(seen.peers.values())
    others, full = total - free - own - partners, _is_full(seen.gpu)
    evidence = [refused, f"GPU {seen.gpu.index} has {size(free)} free of {size(total)}"]
    if not full and case.passes("pin_memory"):
        fixes = ["Set `pin_memory=False`, or use fewer DataLoader workers."]
        what_happened = "could not pin any more host memory."
        return Explanation("host-oom", what_happened, evidence, fixes, "likely")
    figures = Figures("driver", None)
    if others_hold_much(others, total):
        facts = facts_of(case, figures, total - others - CUDA_CONTEXT_BYTES)
        found = blame_other_processes(case, seen, others, total, facts)
        if not certain:
            evidence.append("The error does not say which GPU it is about, and several are full")
        sure = found.confidence if full and certain else "likely"
        return replace(found, evidence=[*evidence, *found.evidence], confidence=sure)
    if not full:
        evidence[-1] += " now, so whatever held it may have gone"
        return Explanation("gpu-occupied", "ran out of GPU memory.", evidence, confidence="likely")
    tensors = case.rank.memory.allocated or 0
    shares = _shares(case, Figures("driver", None, total, free, tensors, reserved - tensors), seen)
    found = own_tensors(
        case, figures, total - CUDA_CONTEXT_BYTES, shares.of_the_gpu() if shares else None
    )
    cache = (
        f"cuBLAS and NCCL cannot use torch's cache: `torch.cuda.empty_cache()` before this line "
        f"gives them up to {size(reserved - tensors)}."
    )
    if reserved - tensors > CUDA_CONTEXT_BYTES:
        fixes = [cache, *found.fixes]
    else:
        fixes = list(found.fixes)
    return replace(found, evidence=[refused, *found.evidence], fixes=fixes)


def _host(case: Case, figures: Figures) -> Explanation:
    node, wanted = case.state.nodes.get(case.rank.node), figures.wanted
    sample = node.sample if node else None
    what_happened = "ran out of host RAM."
    if wanted:
        what_happened = f"ran out of host RAM, asking for {size(wanted)}."
    if sample is None:
        return Explanation("host-oom", what_happened)
    evidence = [
        f"The host has {size(sample.host_total)}, of which {size(sample.host_available)} is "
        f"available and the ranks hold {size(sum(sample.resident.values()))}"
    ]
    if wanted and wanted > sample.host_total:
        fix = "That one allocation is more than the whole host has: check the shapes at this line."
        return Explanation("host-oom", what_happened, evidence, [fix])
    return Explanation("host-oom", what_happened, evidence)


def _occupancy(case: Case) -> Occupancy | None:
    note = case.note(OutOfMemory)
    uuid = case.rank.memory.gpu
    if note and note.allocator:
        uuid = note.allocator.gpu
    return occupancy(case.state, case.rank, uuid)


def _refusing_gpu(case: Case) -> tuple[Occupancy | None, bool]:
    """The GPU that a driver's error is about, and whether no other could be."""
    note, node = case.note(OutOfMemory), case.state.nodes.get(case.rank.node)
    readable = {}
    if node and node.sample:
        readable = {gpu.uuid: gpu for gpu in node.sample.gpus if gpu.total}
    uuids: Sequence[str | None] = note.candidates if note else ()
    if not uuids:
        if case.rank.memory.reserved:
            uuids = [case.rank.memory.gpu]
        else:
            uuids = list(readable)
    candidates = [readable[uuid] for uuid in uuids if uuid in readable]
    likeliest = [gpu for gpu in candidates if _is_full(gpu)] or candidates[:1]
    if not likeliest:
        return None, False
    return occupancy(case.state, case.rank, likeliest[0].uuid), len(likeliest) == 1


def _is_full(gpu: Gpu) -> bool:
    return gpu.free is not None and gpu.free <= max(
        NEARLY_FULL * (gpu.total or 0), CUDA_CONTEXT_BYTES
    )


def _shares(case: Case, figures: Figures, seen: Occupancy | None) -> Shares | None:
    return shares_of(figures, seen, sharing=case.state.shares_gpus)


def _figures(error: Error | None) -> Figures | None:
    return next(filter(None, map(figures_of, chain(error))), None)
