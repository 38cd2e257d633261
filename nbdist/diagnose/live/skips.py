"""In a cycle of waits, finds the ranks that went past a call which their group was due to make."""

from itertools import pairwise, takewhile
from typing import NamedTuple

from nbdist.protocol.records import MEETINGS, Collective
from nbdist.state import RankState, RunState, Wait


class Skip(NamedTuple):
    ranks: list[int]
    call: Collective


def skipped_call(state: RunState, cycle: list[Wait]) -> Skip | None:
    """By the surest sign that points at one side only."""
    waits_in = {rank: wait.call for wait in cycle for rank in wait.ranks}
    for sign in (_sibling_made_it, _left_usual_order, _left_subgroup_waiting):
        due = [wait for wait in cycle if sign(state, wait, waits_in)]
        absent = {rank for wait in due for rank in wait.missing if rank in waits_in}
        if absent and not any(absent.intersection(wait.ranks) for wait in due):
            return Skip(sorted(absent), due[0].call)
    return None


def _sibling_made_it(state: RunState, wait: Wait, waits_in: dict[int, Collective]) -> bool:
    siblings = _sibling_calls(state, wait, waits_in)
    return any(call.seq == wait.call.seq for call in siblings)


def _sibling_calls(
    state: RunState, wait: Wait, waits_in: dict[int, Collective]
) -> list[Collective]:
    """What other groups, in which no rank waits, have called from the same line."""
    pending = {call.group for call in waits_in.values()}
    calls = (call for rank in state.ranks for call in rank.collectives)
    line = (wait.call.where, wait.call.op)
    return [call for call in calls if (call.where, call.op) == line and call.group not in pending]


def _left_usual_order(state: RunState, wait: Wait, waits_in: dict[int, Collective]) -> bool:
    """Each absent rank is still in its loop, where this call has always come next."""

    def left_it(rank: int) -> bool:
        own = waits_in[rank]
        lines = [(call.group, call.where) for call in _before(state.ranks[rank], own)]
        usual = {after for before, after in pairwise(lines) if before == lines[-1]}
        return (own.group, own.where) in lines and usual == {(wait.call.group, wait.call.where)}

    return all(rank in waits_in and left_it(rank) for rank in wait.missing)


def _left_subgroup_waiting(state: RunState, wait: Wait, waits_in: dict[int, Collective]) -> bool:
    """Only the members count: the other ranks are in the larger group's call by right."""
    call = wait.call
    if call.is_message or call.op in MEETINGS or _sibling_calls(state, wait, waits_in):
        return False
    members = _members(state, call)
    if not all(r in waits_in and members < _members(state, waits_in[r]) for r in wait.missing):
        return False
    if len(wait.missing) != len(wait.ranks):
        return len(wait.missing) < len(wait.ranks)
    earlier = _before(state.ranks[wait.ranks[0]], call)
    return not call.guarded or any((c.group, c.where) == (call.group, call.where) for c in earlier)


def _members(state: RunState, call: Collective) -> set[int]:
    group = state.groups.get(call.group)
    return set(group.ranks if group else ())


def _before(rank: RankState, call: Collective) -> list[Collective]:
    place = (call.group, call.seq, call.op)
    return list(takewhile(lambda c: (c.group, c.seq, c.op) != place, rank.collectives))
