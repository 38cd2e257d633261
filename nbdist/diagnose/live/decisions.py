"""Finds the statement that sent two ranks different ways: it leads to the call of only one."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from nbdist.protocol.records import Collective
from nbdist.protocol.routes import Guard, Route
from nbdist.protocol.zero import ZERO
from nbdist.state import RunState

TRAINING = ("DDP", "backward", "FSDP", ZERO)  # the origins of the calls that every step makes

# How likely a statement is to be the one.
SEEN = 6  # the loaders show it
ON_THE_RANK = 5
ON_DATA = 3
POSSIBLE = 2
UNLIKELY = 1

_SKIPS = ("if", "else", "continue")


class Fork(NamedTuple):
    ranks: tuple[int, int]
    calls: tuple[Collective | None, Collective | None]
    history: list[tuple[Collective, Collective]]  # the pairs before them


class Decision(NamedTuple):
    weight: float
    guard: Guard
    call: Collective  # that it leads to
    depth: int  # of the statement's frame in the call's route
    usual: bool | None  # whether the ranks have more often gone on to this call than to the other
    trains: bool  # the statement has led to a backward before
    ran_out: bool = False  # the other rank's DataLoader has ended

    @property
    def is_certain(self) -> bool:
        return self.weight >= ON_THE_RANK


def route_of(state: RunState, call: Collective | None) -> Route:
    return state.routes.get(call.route, ()) if call else ()


def guards_on(state: RunState, call: Collective | None) -> Iterator[tuple[int, Guard]]:
    """Each with the depth of its frame."""
    for depth, place in enumerate(route_of(state, call)):
        for guard in place.guards:
            yield depth, guard


def decisions_at(state: RunState, fork: Fork) -> list[Decision]:
    """The likeliest first. Of two that are as likely, the inner one."""
    found = [d for side in (0, 1) if fork.calls[side] for d in _Side(state, fork, side).decisions()]
    best = {str(d.guard.where): d for d in sorted(found, key=lambda d: d.weight)}
    return sorted(best.values(), key=lambda d: d.weight)[::-1]


class _Side:
    """One rank's call, as the one that the other rank failed to reach."""

    def __init__(self, state: RunState, fork: Fork, side: int) -> None:
        call, self._other = fork.calls[side], fork.calls[1 - side]
        assert call is not None
        self._state, self._call = state, call
        self._history = [(pair[side], pair[1 - side]) for pair in fork.history]
        self._before = self._history[-1][0] if self._history else None
        self._route, self._last_route = route_of(state, call), route_of(state, self._before)
        if not call.seq:  # it was read from a stack, so its loops are taken to have run before
            self._last_route = self._route
        self._others_draws = (self._other or state.ranks[fork.ranks[1 - side]]).drawn
        self._guards = [entry for entry in guards_on(state, call) if not self._is_shared(*entry)]
        self._left = [(d, g) for d, g in self._guards if g.kind == "loop" and self._was_in(d, g)]

    def decisions(self) -> Iterator[Decision]:
        usual = self._is_usual()
        if self._ran_out():
            loops = [entry for entry in self._left if entry[1].basis != "common"]
            # In a trainer, the loop is not the user's.
            loops += [(0, Guard("loop", place.where, "data")) for place in self._route[:1]]
            for depth, loop in loops[:1]:
                trains = self._trains(depth, loop) or not self._left
                yield Decision(SEEN, loop, self._call, depth, usual, trains, ran_out=True)
        for depth, guard in self._guards:
            if weight := self._weight(depth, guard):
                yield Decision(weight, guard, self._call, depth, usual, self._trains(depth, guard))

    def _is_shared(self, depth: int, guard: Guard) -> bool:
        """A trainer's whole loop is one line of the script's."""
        if guard.kind == "callback":
            return not self._draws_more()
        return _has(route_of(self._state, self._other), self._route, depth, guard)

    def _trains(self, depth: int, guard: Guard) -> bool:
        calls = {call.route: call for call, _ in self._history}.values()
        routes = (route_of(self._state, call) for call in (*calls, self._call))
        inside = (route for route in routes if _has(route, self._route, depth, guard))
        return any(place.callee == "backward" for route in inside for place in route)

    def _was_in(self, depth: int, guard: Guard) -> bool:
        return _has(self._last_route, self._route, depth, guard)

    def _weight(self, depth: int, guard: Guard) -> float:
        if guard.kind == "loop":
            return self._weight_of_loop(depth, guard)
        if guard.kind == "generate":
            return ON_THE_RANK - 1 if self._was_in(depth, guard) and not self._synced() else 0
        if guard.kind != "callback" and not self._came_since(depth, guard):
            return 0
        if guard.basis == "common":
            return UNLIKELY + 0.25
        in_left_loop = any(d == depth and g.where.line == guard.loop for d, g in self._left)
        if guard.kind in _SKIPS and in_left_loop and self._skipped_a_batch():
            return SEEN + 1
        if guard.basis == "rank" and not self._other_has_passed(depth, guard):
            inner = len(self._guards) - self._guards.index((depth, guard))
            return ON_THE_RANK + inner / 1000  # the other rank never got to the inner ones
        if guard.kind in (*_SKIPS, "return") and self._left:
            # The other rank has left a loop around it, which skipping one call does not explain.
            left_at, loop = self._left[0]
            if depth > left_at:
                return POSSIBLE - 0.5
            if guard.kind != "return" and guard.where.line > loop.where.line:
                return POSSIBLE + 0.5
        return ON_DATA

    def _weight_of_loop(self, depth: int, loop: Guard) -> float:
        if not self._was_in(depth, loop):
            return 0
        if loop.basis == "rank":  # which may well give each an equal share
            return POSSIBLE + 0.25
        if loop.basis == "common":
            return UNLIKELY
        return ON_DATA if loop.where.code.startswith("while") else POSSIBLE

    def _came_since(self, depth: int, guard: Guard) -> bool:
        """Whether the statement has run since the ranks' last common call."""
        if guard.where.line > self._route[depth].where.line:  # only in an earlier iteration
            loops = (g for g in self._route[depth].guards if g.kind == "loop")
            if not any(g.where.line <= guard.loop and self._was_in(depth, g) for g in loops):
                return False
        for level, (last, now) in enumerate(zip(self._last_route, self._route, strict=False)):
            if last.where.line != now.where.line:
                if last.where.line > now.where.line or depth > level:  # a loop has begun anew
                    return True
                return depth == level and last.where.line < guard.where.line <= now.where.line
        return True

    def _other_has_passed(self, depth: int, guard: Guard) -> bool:
        """Then an `if` on the rank may only ask who is in a subgroup."""
        routes = {theirs.route for _, theirs in self._history}
        passed = (
            _has(self._state.routes.get(key, ()), self._route, depth, guard) for key in routes
        )
        return guard.kind in ("if", "else") and self._call.origin not in TRAINING and any(passed)

    def _synced(self) -> bool:
        """With `synced_gpus`, generate all-reduces a flag."""
        return any(c.origin == "transformers" and c.reduces for c, _ in self._history[-256:])

    def _is_usual(self) -> bool | None:
        def step(call: Collective | None) -> object:
            return call and (call.route, call.subject, call.op)

        earlier = [step(call) for call, _ in self._history]
        followers = [after for before, after in pairwise(earlier) if before == earlier[-1]]
        ours, theirs = (followers.count(step(call)) for call in (self._call, self._other))
        return None if ours == theirs else ours > theirs

    # What the loaders show

    def _ran_out(self) -> bool:
        """The other rank's loader has ended, and this one's has given another batch."""
        if not self._history:
            return False
        ours, theirs = self._history[-1]
        goes_on = self._call.drawn[0] > ours.drawn[0] and self._call.drawn[1] == ours.drawn[1]
        return goes_on and self._others_draws[1] > theirs.drawn[1]

    def _draws_more(self) -> bool:
        """Since the last common call."""
        if not self._history:
            return False
        ours, theirs = self._history[-1]
        return self._call.drawn[0] - ours.drawn[0] > self._others_draws[0] - theirs.drawn[0]

    def _skipped_a_batch(self) -> bool:
        """Between two common calls, the other rank drew more batches than this one."""
        ours = [*(call.drawn for call, _ in self._history), self._call.drawn]
        theirs = [*(call.drawn for _, call in self._history), self._others_draws]
        for (own, own_next), (other, other_next) in zip(
            pairwise(ours), pairwise(theirs), strict=True
        ):
            gained = (other_next[0] - other[0]) - (own_next[0] - own[0])
            if gained > 0 and other_next[1] - other[1] <= own_next[1] - own[1]:
                return True
        return False


def _has(route: Route, reference: Route, depth: int, guard: Guard) -> bool:
    """Whether `route` passes the guard of `reference`, in the same call of its function."""
    if len(route) <= depth:
        return False
    callers = zip(route[:depth], reference[:depth], strict=True)
    if any(one.where.line != other.where.line for one, other in callers):
        return False
    return any(
        (g.kind, str(g.where)) == (guard.kind, str(guard.where)) for g in route[depth].guards
    )
