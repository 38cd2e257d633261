"""Finds the first calls at which two ranks' paths through the user's code were no longer the same.

Collectives of one size pair up whatever they are for, so that may be well before any blocks.
"""

from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import NamedTuple

from nbdist.diagnose.live.decisions import POSSIBLE, Decision, Fork, decisions_at, guards_on
from nbdist.diagnose.shared.minority import minority
from nbdist.protocol.records import MEETINGS, Collective
from nbdist.state import RunState
from nbdist.state.rank import lane

Calls = Mapping[int, Collective | None]  # by rank; None for one that has made no further call
Pair = tuple[Collective, Collective]


class Parting(NamedTuple):
    calls: Calls  # the first that differ
    decisions: list[Decision]  # that may have led to it, the likeliest first
    inside: list[int]  # the ranks that make the call which the first decision leads to
    outside: list[int]


def find_parting(state: RunState, blocked: Calls) -> Parting | None:
    """None if the ranks took the same path to the `blocked` calls, which cannot complete."""
    made = [call for call in blocked.values() if call is not None]
    if not all(call.position and call.op not in MEETINGS for call in made):
        return None
    if any(call.is_message for call in made):
        return _parting_of_stages(state, blocked)
    if len({bool(call.route) for call in made}) > 1 and not any(call.guarded for call in made):
        return None  # every statement would seem to lead to the call whose route is known
    usual = _usual_rank(blocked)
    others = {purpose(call): rank for rank, call in blocked.items()}
    forks = [
        fork
        for rank in others.values()
        if rank != usual and (fork := _fork(state, usual, rank, blocked))
    ]
    if not forks:
        return None
    fork = min(forks, key=lambda fork: len(fork.history))
    calls = _calls_at(state, fork, blocked)
    decisions = decisions_at(state, fork)
    taken = purpose(decisions[0].call if decisions else fork.calls[0] or fork.calls[1])
    inside = sorted(rank for rank, call in calls.items() if purpose(call) == taken)
    return Parting(calls, decisions, inside, sorted(calls.keys() - set(inside)))


def _parting_of_stages(state: RunState, blocked: Calls) -> Parting | None:
    """A rank waits in a send or recv for a peer that has left their loop, as in a pipeline."""
    waiting = {rank: call for rank, call in blocked.items() if call and call.is_message}
    for rank, call in waiting.items():
        if call.peer is None or call.peer in waiting or call.peer not in blocked:
            continue
        fork = Fork((rank, call.peer), (call, blocked[call.peer]), _exchanged(state, rank, call))
        # Stages take different branches by right, so only a jump or a loop's end tells.
        decisions = [
            d._replace(trains=True)  # a schedule calls backward out of sight
            for d in decisions_at(state, fork)
            if d.call is call and d.guard.kind not in ("if", "else") and d.weight > POSSIBLE
        ]
        if fork.history and decisions:
            return Parting(blocked, decisions, sorted(waiting), [call.peer])
    return None


def _exchanged(state: RunState, rank: int, last: Collective) -> list[Pair]:
    """The messages before `last` that went the same way, each with the peer's call for it."""
    assert last.peer is not None
    mirror = (last.group, "recv" if last.op == "send" else "send", rank, last.tag)
    theirs = {c.seq: c for c in state.ranks[last.peer].collectives if lane(c) == mirror}
    ours = (c for c in state.ranks[rank].collectives if lane(c) == lane(last))
    return [(call, theirs[call.seq]) for call in ours if call.seq in theirs]


def purpose(call: Collective | None) -> tuple[object, ...]:
    """What is equal on ranks that are at the same point of the script."""
    if call is None:
        return ()
    return call.group, call.op, call.origin, call.subject, call.route


def _is_collective(call: Collective) -> bool:
    return not call.is_message and call.op not in MEETINGS


def _usual_rank(blocked: Calls) -> int:
    odd = minority({rank: purpose(call) for rank, call in blocked.items()}) or ()
    return min(blocked.keys() - set(odd))


def _fork(state: RunState, one: int, other: int, blocked: Calls) -> Fork | None:
    history = _paired_before(state, one, other, blocked)
    last = (blocked[one], blocked[other])
    differing = [place for place, pair in enumerate(history) if not _agree(state, *pair)]
    unbroken = len(history)
    while unbroken - 1 in differing:
        unbroken -= 1
    for place in differing:
        fork = Fork((one, other), history[place], history[:place])
        if place >= unbroken or _is_astray(state, fork):
            return fork
    if last == (None, None):  # both have left
        return None
    if last[0] and last[1] and _agree(state, last[0], last[1]):
        return None
    return Fork((one, other), last, history)


def _paired_before(state: RunState, one: int, other: int, blocked: Calls) -> list[Pair]:
    """On NCCL, Python has run on beyond the blocked calls."""
    theirs = {(call.group, call.seq): call for call in _before(state, other, blocked[other])}
    ours = _before(state, one, blocked[one])
    return [(call, theirs[key]) for call in ours if (key := (call.group, call.seq)) in theirs]


def _before(state: RunState, rank: int, last: Collective | None) -> Iterator[Collective]:
    def is_earlier(call: Collective) -> bool:
        return last is None or call.group != last.group or call.seq < last.seq

    calls = (call for call in state.ranks[rank].collectives if _is_collective(call))
    return (call for call in takewhile(is_earlier, calls) if call.position)


def _agree(state: RunState, one: Collective, other: Collective) -> bool:
    """Also if each branch of an `if` makes the call, or each rank has an `if` of its own."""
    if purpose(one) == purpose(other) or "join()" in (one.origin, other.origin):
        return True
    if purpose(one)[:-1] != purpose(other)[:-1]:
        return False
    ours, theirs = ({guard for _, guard in guards_on(state, call)} for call in (one, other))
    ours, theirs = ours - theirs, theirs - ours
    opposite = {g.where.line for g in ours if g.kind != "loop"} & {g.where.line for g in theirs}
    by_rank = all(any(g.basis == "rank" and g.kind != "loop" for g in s) for s in (ours, theirs))
    return bool(opposite) or by_rank or not (one.route and other.route)


def _is_astray(state: RunState, fork: Fork) -> bool:
    """For calls after which the ranks seemed to agree again, as when one is a whole step ahead."""
    if len({call and (call.origin, call.subject) for call in fork.calls}) > 1:
        return True
    return any(d.guard.basis == "rank" and d.is_certain for d in decisions_at(state, fork)[:1])


def _calls_at(state: RunState, fork: Fork, blocked: Calls) -> Calls:
    """Every rank's call at the fork, and not only those of the two that were compared."""
    if fork.calls == tuple(blocked[rank] for rank in fork.ranks):
        return blocked
    first = fork.calls[0]
    assert first is not None
    calls = dict(zip(fork.ranks, fork.calls, strict=True))
    for rank in blocked.keys() - calls.keys():
        own = _before(state, rank, blocked[rank])
        if call := next((c for c in own if (c.group, c.seq) == (first.group, first.seq)), None):
            calls[rank] = call
    return calls
