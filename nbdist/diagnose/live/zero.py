"""Why the collectives of ranks under DeepSpeed's ZeRO have come apart."""

from itertools import pairwise
from typing import NamedTuple

from nbdist.common.grouping import group_by_value
from nbdist.common.wording import at, name_ranks
from nbdist.protocol.records import Collective
from nbdist.protocol.zero import ALL_RANK_CALLS, GATHER, ZERO, GradientBucket, LeftOrder
from nbdist.state import RankState, RunState
from nbdist.state.matcher import Pairing

NAMED = 4

_SAME_MODULES = (
    "Under ZeRO every rank must run the same modules in the same order. Take the branch on all "
    "ranks or on none, or run {module} everywhere and multiply its output by 0 where it is not "
    "wanted."
)
_LEAF = (
    "If it is one of a block's experts, pass the block's class to "
    "`deepspeed.utils.set_z3_leaf_modules`."
)


class Branch(NamedTuple):
    ranks: list[int]
    summary: str
    fixes: list[str]


def all_rank_fix(*calls: Collective) -> str | None:
    """Advice if only some ranks made a call of DeepSpeed's that communicates."""
    call = next((call for call in calls if call.origin in ALL_RANK_CALLS), None)
    if call is None or (len(calls) > 1 and len({call.origin for call in calls}) == 1):
        return None
    if call.origin == GATHER:
        return (
            f"Every rank must enter `{GATHER}`, since each holds a part of the weights: make the "
            f"call{at(call.where)} on all ranks, and test the rank only inside the block."
        )
    return (
        f"Every rank must call `{call.origin}`, since each holds a part of the state: make the "
        f"call{at(call.where)} on all ranks."
    )


def first_departure(state: RunState, pairing: Pairing) -> Pairing:
    """Layers are often of one size, so calls for different ones may have paired for a while."""
    latest = next(iter(pairing.values()))
    if not _of_zero(pairing):
        return pairing
    earlier = {rank: _before(state.ranks[rank], latest) for rank in pairing}
    for seq in sorted(set.intersection(*map(set, earlier.values()))):
        calls = {rank: earlier[rank][seq] for rank in pairing}
        if _of_zero(calls) and len({(call.origin, call.subject) for call in calls.values()}) > 1:
            return calls
    return pairing


def different_modules(state: RunState, pairing: Pairing) -> Branch | None:
    """The ranks gather or reduce for different modules, because their forwards differ."""
    if any(call.origin != ZERO for call in pairing.values()):
        return None
    return _by_order(state, pairing) or _by_subjects(state, pairing)


def _by_order(state: RunState, pairing: Pairing) -> Branch | None:
    """ZeRO-3 gathers ahead, so its calls may part only well after the branch."""
    noted = {rank: state.ranks[rank].noted(LeftOrder) for rank in sorted(pairing)}
    for notes in noted.values():
        for note in reversed(notes):
            odd = [rank for rank in noted if note in noted[rank]]
            if peers := [rank for rank in noted if rank not in odd]:
                return _one_sided(odd, peers, set(note.modules), note.skipped)
    return None


def _by_subjects(state: RunState, pairing: Pairing) -> Branch | None:
    sides = list(group_by_value({rank: call.subject for rank, call in pairing.items()}).values())
    alike = len({call.op for call in pairing.values()}) == 1
    if len(sides) < 2 or not alike or not all(call.subject for call in pairing.values()):
        return None

    def modules(ranks: list[int]) -> set[str]:
        return _modules(state.ranks[ranks[0]], pairing[ranks[0]])

    def as_before(ranks: list[int]) -> bool:
        return _follows_as_before(state.ranks[ranks[0]], pairing[ranks[0]])

    odd, *_, usual = sorted(sides, key=lambda r: (as_before(r), len(r), len(modules(r))))
    own, due = modules(odd), modules(usual)
    if own < due:
        return _one_sided(odd, usual, due - own, skipped=True)
    if own > due:
        return _one_sided(odd, usual, own - due, skipped=False)
    summary = (
        f"{name_ranks(odd)} ran {_listed(own - due)} where {name_ranks(usual)} ran "
        f"{_listed(due - own)}"
    )
    if as_before(odd) == as_before(usual) and len(odd) == len(usual):
        odd = sorted(pairing)  # nothing tells which side took the branch
    return _branch(odd, summary, own ^ due)


def _one_sided(odd: list[int], peers: list[int], modules: set[str], skipped: bool) -> Branch:
    if skipped:
        summary = f"{name_ranks(odd)} skipped {_listed(modules)}, which {name_ranks(peers)} ran"
    else:
        summary = f"{name_ranks(odd)} ran {_listed(modules)}, which {name_ranks(peers)} did not"
    return _branch(odd, summary, modules)


def _branch(ranks: list[int], summary: str, modules: set[str]) -> Branch:
    fixes = [_SAME_MODULES.format(module=_listed(modules))]
    if any("expert" in name for name in modules):
        fixes.append(_LEAF)
    return Branch(ranks, f"{summary}, so ZeRO's collectives no longer pair up.", fixes)


def _of_zero(pairing: Pairing) -> bool:
    return any(call.origin in (ZERO, *ALL_RANK_CALLS) for call in pairing.values())


def _before(rank: RankState, call: Collective) -> dict[int, Collective]:
    in_group = (
        c for c in rank.collectives if c.group == call.group and c.op not in ("send", "recv")
    )
    return {c.seq: c for c in in_group if c.seq < call.seq}


def _follows_as_before(rank: RankState, call: Collective) -> bool:
    subjects = [earlier.subject for earlier in _before(rank, call).values() if earlier.subject]
    return bool(subjects) and (subjects[-1], call.subject) in pairwise(subjects)


def _modules(rank: RankState, call: Collective) -> set[str]:
    buckets = (note for note in rank.noted(GradientBucket) if note.subject == call.subject)
    return set(next((bucket.modules for bucket in buckets), [call.subject]))


def _listed(modules: set[str]) -> str:
    text = ", ".join(f"`{name}`" for name in sorted(modules)[:NAMED])
    if len(modules) > NAMED:
        return f"{text} and {len(modules) - NAMED} more modules"
    return text
