"""Who waits for whom, from the ranks' records of their collectives."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from math import prod

from nbdist.diagnose.live.mismatches import cannot_complete, first_mismatch
from nbdist.diagnose.live.partings import purpose
from nbdist.protocol.records import Collective
from nbdist.state import RankState, RunState, Wait
from nbdist.state.rank import Lane, lane

CERTAIN_AFTER = 0.5  # seconds for which a rank must stand still to be part of a deadlock
BUFFERED_SEND = 2**20  # elements; NCCL may complete a smaller send before it is received
MOST_WAITS_FOLLOWED = 16
TIMEOUT_GRACE = 10.0  # seconds by which torch may be late in raising a timeout

Counts = dict[int, dict[Lane, int]]  # how many calls each rank has started


def find_waits(state: RunState) -> list[Wait]:
    awake = (rank for rank in state.ranks if rank.busy and not rank.suspended)
    blocked = [rank for rank in awake if rank.blocked_since is not None]
    if not blocked:
        return []
    progress = _Progress(state)
    heads = progress.replay_streams()
    options = {rank.rank: list(progress.unmet(rank, heads.get(rank.rank))) for rank in blocked}
    for rank, option in _at_odds(state):
        if rank in options:
            options[rank] = [option]
    for rank, option in _held_up_by_suspended(state, blocked):
        options[rank] = options[rank] or [option]
    options = {rank: unmet for rank, unmet in options.items() if unmet}
    stuck = _stuck(state, options)
    together: dict[tuple[object, ...], list[int]] = defaultdict(list)
    for rank, ((call, missing), *_) in options.items():
        key = (lane(call), call.seq, purpose(call), call.where, id(missing), rank in stuck)
        together[key].append(rank)
    waits = [
        Wait(tuple(ranks), *options[ranks[0]][0], deadlocked=ranks[0] in stuck)
        for ranks in together.values()
    ]
    return [replace(wait, seconds=_seconds_waited(state, wait, waits)) for wait in waits]


def _seconds_waited(state: RunState, wait: Wait, waits: list[Wait]) -> float:
    """Since the call was made, less the time for which a rank that it depends on was paused."""
    since = min(state.ranks[rank].last_call_at for rank in wait.ranks)
    involved = {*wait.ranks, *wait.missing}
    for other in waits[:MOST_WAITS_FOLLOWED]:
        if not involved.isdisjoint(other.ranks):
            involved.update(other.missing)
    at_rest = max(state.ranks[rank].seconds_at_rest(since, state.now) for rank in involved)
    return max(0.0, state.now - since - at_rest)


def out_of_step(state: RunState) -> bool:
    """Whether a cell has left a call behind that a later one of its peers' would pair with."""
    progress = _Progress(state)
    return any(not call.position for rank in state.ranks for call, _ in progress.outstanding(rank))


def left_unmatched(state: RunState) -> list[Wait]:
    """The first call of each rank that its peers never joined, whether or not it blocked."""
    progress = _Progress(state)
    together: dict[tuple[object, ...], list[tuple[int, Collective, tuple[int, ...]]]] = {}
    for rank in state.ranks:
        for call, missing in list(progress.outstanding(rank))[:1]:
            if call.op not in ("send", "recv", "new_group", "split_group"):
                together.setdefault((call.seq, purpose(call)), []).append(
                    (rank.rank, call, missing)
                )
    return [Wait(tuple(e[0] for e in entries), *entries[0][1:]) for entries in together.values()]


def missing_from(state: RunState, rank: int, call: Collective) -> tuple[int, ...]:
    """The ranks that have not made the call that pairs with this one."""
    return _Progress(state).missing(rank, call)


Unmet = tuple[Collective, tuple[int, ...]]  # a call, and the ranks that have not joined it


class _Progress:
    def __init__(self, state: RunState) -> None:
        self._state = state
        self._started: Counts = {rank.rank: rank.issued for rank in state.ranks}
        self._missing: dict[tuple[str, int], tuple[int, ...]] = {}

    def missing(self, rank: int, call: Collective) -> tuple[int, ...]:
        if call.is_message:
            return self._missing_peer(rank, call)
        key = (call.group, call.seq)
        if key not in self._missing:
            group, own = self._state.groups.get(call.group), lane(call)
            members = []
            if group:
                members = [member for member in group.ranks if member in self._started]
            behind = (m for m in members if self._started[m].get(own, 0) < call.seq)
            self._missing[key] = tuple(behind)
        return self._missing[key]

    def _missing_peer(self, rank: int, call: Collective) -> tuple[int, ...]:
        if call.peer is None or call.peer not in self._started:
            return ()
        if call.op == "send":
            sender, receiver = rank, call.peer
        else:
            sender, receiver = call.peer, rank
        if (call.group, "recv", None, call.tag) in self._started[receiver]:
            return ()  # it also receives from any rank, so the counts do not say who is missing
        if call.op == "send":
            theirs = (call.group, "recv", sender)
        else:
            theirs = (call.group, "send", receiver)
        if self._started[call.peer].get((*theirs, call.tag), 0) < call.seq:
            return (call.peer,)
        return ()

    def outstanding(self, rank: RankState) -> Iterator[Unmet]:
        """The oldest call in each lane that some peer has not joined."""
        open_lanes = dict.fromkeys(rank.issued, True)
        oldest: dict[Lane, Unmet] = {}
        for call in reversed(rank.collectives):
            given_up = call.gives_up_after is not None and call is not rank.collectives[-1]
            if open_lanes.get(key := lane(call)) and not given_up:
                if missing := self.missing(rank.rank, call):
                    oldest.pop(key, None)
                    oldest[key] = call, missing
                else:
                    del open_lanes[key]
                    if not open_lanes:
                        break
        return reversed(oldest.values())

    def unmet(self, rank: RankState, head: Collective | None) -> Iterator[Unmet]:
        """The calls that a rank that stands still may be waiting in."""
        last = rank.collectives[-1] if rank.collectives else None
        if head is not None:
            yield head, self.missing(rank.rank, head)
        elif last is not None and not last.asynchronous and not last.enqueued:
            if missing := self.missing(rank.rank, last):
                yield last, missing
            else:
                yield from (o for o in self.outstanding(rank) if o[0].asynchronous)
        else:
            yield from self.outstanding(rank)

    def replay_streams(self) -> dict[int, Collective]:
        """Find the call that holds up each rank's GPU stream, on NCCL.

        A call that was issued behind it has not started, however far Python has run ahead.
        """
        ranks = self._state.ranks
        if not any(r.unfinished or (r.collectives and r.collectives[-1].enqueued) for r in ranks):
            return {}
        depth = max(8, 8192 // len(ranks))
        queues = {rank.rank: _latest_calls(rank, depth) for rank in ranks}
        self._started = {rank.rank: dict(rank.issued) for rank in ranks}
        for rank, queue in queues.items():
            self._started[rank] |= {lane(call): call.seq - 1 for call in queue}
        while any([self._advance(rank, queue) for rank, queue in queues.items()]):  # noqa: C419
            self._missing.clear()
        return {rank: queue[-1] for rank, queue in queues.items() if queue}

    def _advance(self, rank: int, queue: list[Collective]) -> bool:
        moved = False
        while queue:
            call = queue[-1]
            if self._started[rank][lane(call)] < call.seq:
                self._started[rank][lane(call)], moved = call.seq, True
            holds = _holds_stream(call) or call == self._state.ranks[rank].unfinished
            if holds and self.missing(rank, call):
                break
            queue.pop()
            moved = True
        return moved


def _latest_calls(rank: RankState, depth: int) -> list[Collective]:
    """The newest first, back to where a report left calls out. The order before that is unknown."""
    calls: list[Collective] = []
    expected: dict[Lane, int] = {}
    for call in islice(reversed(rank.collectives), depth):
        if expected.get(lane(call), call.seq) != call.seq:
            break
        expected[lane(call)] = call.seq - 1
        calls.append(call)
    return calls


def _holds_stream(call: Collective) -> bool:
    """For certain. Another call does if the script has waited for it, which only the GPU shows."""
    buffered = call.op == "send" and sum(map(prod, call.shapes)) < BUFFERED_SEND
    return call.enqueued and not (call.asynchronous or buffered or call.gives_up_after)


def _at_odds(state: RunState) -> Iterator[tuple[int, Unmet]]:
    """Ranks that are in the same place of a group's sequence with calls that cannot pair."""
    for pairing in state.matcher.disagreements:
        if not cannot_complete(state, pairing):
            continue
        sides: dict[object, list[int]] = defaultdict(list)
        for rank, call in pairing.items():
            sides[call.op, call.peer, call.shapes, call.dtype].append(rank)
        for side in sides.values():
            others = tuple(sorted(pairing.keys() - set(side)))
            for rank in side:
                call = pairing[rank]
                blocking = not (call.asynchronous or call.enqueued)
                if not blocking or state.ranks[rank].collectives[-1] is call:
                    yield rank, (call, others)
        return


def _held_up_by_suspended(state: RunState, blocked: list[RankState]) -> Iterator[tuple[int, Unmet]]:
    """A rank that was suspended inside a call has joined it, and still keeps it from ending."""
    suspended = {rank.rank for rank in state.ranks if rank.suspended}
    if not suspended:
        return
    members = {key: tuple(sorted(suspended & {*g.ranks})) for key, g in state.groups.items()}
    for rank in (rank for rank in blocked if rank.collectives):
        call = rank.collectives[-1]
        if not call.is_message:
            if members.get(call.group):
                yield rank.rank, (call, members[call.group])
        elif call.peer in suspended:
            yield rank.rank, (call, (call.peer,))


def will_give_up(call: Collective, waited: float) -> bool:
    """Whether the wait is yet to end by itself, in a timeout that the script catches."""
    return call.gives_up_after is not None and waited < call.gives_up_after + TIMEOUT_GRACE


def _stuck(state: RunState, options: dict[int, list[Unmet]]) -> set[int]:
    """Assume the worst of every rank that stands still, then acquit those that could go on."""
    in_cell = any(
        state.ranks[r].cell is not None and state.ranks[r].phase != "running" for r in options
    )
    stood = {r: state.now - (state.ranks[r].blocked_since or 0) for r in options}
    stuck = {r for r in options if stood[r] >= CERTAIN_AFTER}
    if first_mismatch(state) is None:
        stuck -= {r for r in stuck if any(will_give_up(call, stood[r]) for call, _ in options[r])}
    # A paused rank will go on with the script, but it will never join a cell's collective.
    gone = {r.rank for r in state.ranks if not r.busy and (in_cell or r.phase != "paused")}
    awaited = {id(missing): (call, missing) for own in options.values() for call, missing in own}
    abandoned = {
        key
        for key, (call, missing) in awaited.items()
        if any(call.group in state.ranks[rank].destroyed for rank in missing)
    }
    while True:
        never = stuck | gone
        doomed = {
            key: key in abandoned or not never.isdisjoint(missing)
            for key, (_, missing) in awaited.items()
        }
        acquitted = {r for r in stuck if not all(doomed[id(m)] for _, m in options[r])}
        if not acquitted:
            return stuck
        stuck -= acquitted
