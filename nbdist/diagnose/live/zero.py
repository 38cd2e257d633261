"""Why the collectives of ranks under DeepSpeed's ZeRO have come apart."""

from itertools import pairwise
from typing import NamedTuple

from nbdist.common.grouping import group_by_value
from nbdist.common.wording import at, name_ranks
from nbdist.protocol.records import Collective
from nbdist.protocol.zero import ALL_RANK_CALLS, GATHER, ZERO, GradientBucket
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
    sides = list(group_by_value({rank: call.subject for rank, call in pairing.items()}).values())
    if len(sides) < 2 or not all(call.origin == ZERO and call.subject for call in pairing.values()):
        return None

    def normality(ranks: list[int]) -> tuple[int, ...]:
        rank, call = state.ranks[ranks[0]], pairing[ranks[0]]
        return _follows_as_before(rank, call), len(ranks), len(_modules(rank, call))

    odd, usual = min(sides, key=normality), max(sides, key=normality)
    if odd is usual:  # nothing tells which side took the branch
        odd, usual = sides[:2]
    rank, call = state.ranks[odd[0]], pairing[odd[0]]
    own, due = _modules(rank, call), _modules(state.ranks[usual[0]], pairing[usual[0]])
    known = {name for earlier in _before(rank, call).values() for name in _modules(rank, earlier)}
    culprits, who, peers = odd, name_ranks(odd), name_ranks(usual)
    if normality(odd) == normality(usual):
        culprits, modules = sorted(pairing), own ^ due
        summary = f"{who} ran {_listed(own)} where {peers} ran {_listed(due)}"
    elif own > due or (own - due - known and not due - own - known):
        modules = own - due
        summary = f"{who} ran {_listed(modules)}, which {peers} did not"
    else:
        modules = due - own
        summary = f"{who} skipped {_listed(modules)}, which {peers} ran"
    fixes = [_SAME_MODULES.format(module=_listed(modules))]
    if any("expert" in name for name in modules):
        fixes.append(_LEAF)
    return Branch(culprits, f"{summary}, so ZeRO's collectives no longer pair up.", fixes)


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
