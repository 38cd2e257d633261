"""Which module a rank has skipped, where the line of the branch is not on any collective's way.

ZeRO gathers ahead and reduces in buckets, and a library's model has its branches in its own code.
"""

from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

from nbdist.common.grouping import group_by_value
from nbdist.common.wording import at, name_ranks, some_names
from nbdist.diagnose.live.decisions import route_of
from nbdist.protocol.records import Collective, Frame
from nbdist.protocol.routes import ConditionalModules
from nbdist.protocol.zero import ZERO, GradientBucket, LeftOrder
from nbdist.state import RankState, RunState
from nbdist.state.matcher import Pairing

NAMED = 4

_LEAF = (
    "If it is one of a block's experts, pass the block's class to "
    "`deepspeed.utils.set_z3_leaf_modules`."
)


class Branch(NamedTuple):
    ranks: list[int]
    summary: str
    fixes: list[str]
    where: Frame | None


def different_modules(state: RunState, calls: Mapping[int, Collective | None]) -> Branch | None:
    """The ranks gather or reduce for different modules, because their forwards differ."""
    pairing = {rank: call for rank, call in calls.items() if call is not None}
    if len(pairing) < len(calls) or {c.origin for c in pairing.values()} not in ({ZERO}, {"FSDP"}):
        return None
    return _by_order(state, pairing) or _by_subjects(state, pairing)


def same_modules_fix(modules: str, branch: Frame | None) -> str:
    return (
        "A sharded model must run the same modules in the same order on every rank. Run "
        f"{modules} everywhere, on a dummy input if need be, and multiply its output by 0 where it "
        f"is not wanted; or take the branch{at(branch)} on all ranks or on none."
    )


def _by_order(state: RunState, pairing: Pairing) -> Branch | None:
    """ZeRO-3 gathers ahead, so its calls may part only well after the branch."""
    noted = {rank: state.ranks[rank].noted(LeftOrder) for rank in sorted(pairing)}
    for notes in noted.values():
        for note in reversed(notes):
            odd = [rank for rank in noted if note in noted[rank]]
            if peers := [rank for rank in noted if rank not in odd]:
                return _one_sided(state, odd, peers, set(note.modules), note.skipped)
    return None


def _by_subjects(state: RunState, pairing: Pairing) -> Branch | None:
    sides = list(group_by_value({rank: call.subject for rank, call in pairing.items()}).values())
    alike = len({call.op for call in pairing.values()}) == 1
    if any(call.origin == "FSDP" for call in pairing.values()):
        alike = len({(call.op, call.route) for call in pairing.values()}) == 1
    if len(sides) < 2 or not alike or not all(call.subject for call in pairing.values()):
        return None

    def modules(ranks: list[int]) -> set[str]:
        return _modules(state.ranks[ranks[0]], pairing[ranks[0]])

    def as_before(ranks: list[int]) -> bool:
        return _follows_as_before(state.ranks[ranks[0]], pairing[ranks[0]])

    odd, *_, usual = sorted(sides, key=lambda r: (as_before(r), len(r), len(modules(r))))
    own, due = modules(odd), modules(usual)
    if own < due:
        return _one_sided(state, odd, usual, due - own, skipped=True)
    if own > due:
        return _one_sided(state, odd, usual, own - due, skipped=False)
    summary = (
        f"{name_ranks(odd)} ran {_listed(own - due)} where {name_ranks(usual)} ran "
        f"{_listed(due - own)}"
    )
    if as_before(odd) == as_before(usual) and len(odd) == len(usual):
        for runs, skips in ((odd, usual), (usual, odd)):
            if _condition_of(state, modules(runs)) and not _condition_of(state, modules(skips)):
                return _one_sided(state, skips, runs, modules(runs), skipped=True)
        odd = sorted(pairing)  # nothing tells which side took the branch
    return _branch(state, odd, summary, own ^ due, _branch_before(state, pairing[odd[0]]))


def _one_sided(
    state: RunState, odd: list[int], peers: list[int], modules: set[str], skipped: bool
) -> Branch:
    if skipped:
        summary = f"{name_ranks(odd)} skipped {_listed(modules)}, which {name_ranks(peers)} ran"
    else:
        summary = f"{name_ranks(odd)} ran {_listed(modules)}, which {name_ranks(peers)} did not"
    return _branch(state, odd, summary, modules)


def _branch(
    state: RunState, ranks: list[int], summary: str, modules: set[str], seen: Frame | None = None
) -> Branch:
    where = _condition_of(state, modules) or seen
    fixes = [same_modules_fix(_listed(modules), where)]
    if state.ranks[ranks[0]].noted(ConditionalModules) and any(
        "expert" in name for name in modules
    ):
        fixes.append(_LEAF)
    return Branch(ranks, f"{summary}, so their collectives no longer pair up.", fixes, where)


def _condition_of(state: RunState, modules: set[str]) -> Frame | None:
    """The `if` under which a forward calls one of these, in a model that DeepSpeed holds."""
    for note in state.ranks[0].noted(ConditionalModules):
        for name, guard in note.guards.items():
            if any(f"{module}.".startswith(f"{name}.") for module in modules):
                return guard.where
    return None


def _branch_before(state: RunState, call: Collective) -> Frame | None:
    """In a loop over layers or experts, the calls for all of them come from one line."""
    places = [place for place in route_of(state, call)[-1:] if place.where.function == "forward"]
    guards = [guard for place in places for guard in place.guards]
    return next((g.where for g in guards[::-1] if g.kind != "loop" and g.basis != "common"), None)


def _before(rank: RankState, call: Collective) -> dict[int, Collective]:
    in_group = (c for c in rank.collectives if c.group == call.group and not c.is_message)
    return {c.seq: c for c in in_group if c.seq < call.seq}


def _follows_as_before(rank: RankState, call: Collective) -> bool:
    subjects = [earlier.subject for earlier in _before(rank, call).values() if earlier.subject]
    return bool(subjects) and (subjects[-1], call.subject) in pairwise(subjects)


def _modules(rank: RankState, call: Collective) -> set[str]:
    buckets = (note for note in rank.noted(GradientBucket) if note.subject == call.subject)
    return set(next((bucket.modules for bucket in buckets), [call.subject]))


def _listed(modules: set[str]) -> str:
    text = some_names(sorted(modules), most=NAMED)
    return f"{text} modules" if len(modules) > NAMED else text
