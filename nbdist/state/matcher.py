"""Pairs up the ranks' collectives, and keeps the pairings whose arguments differ."""

from collections.abc import Hashable

from nbdist.protocol.records import Collective, Group

MAX_OPEN = 4096  # pairings stay open for good when a fast rank's report skipped some calls
MAX_DISAGREEMENTS = 32

Pairing = dict[int, Collective]  # by rank


class CollectiveMatcher:
    def __init__(self) -> None:
        self._open: dict[Hashable, Pairing] = {}
        self._kinds: set[Hashable] = set()
        self.disagreements: list[Pairing] = []  # the first of each kind, oldest first

    def enter(self, rank: int, call: Collective, group: Group | None) -> None:
        if call.is_message:
            route: tuple[int | None, int | None]
            if call.op == "send":
                route = (rank, call.peer)
            else:
                route = (call.peer, rank)
            key = (call.group, call.seq, route, call.tag)
            parties = 2
        else:
            key = (call.group, call.seq, None, 0)  # type: ignore[assignment]
            parties = len(group.ranks) if group else 1
        pairing = self._open.setdefault(key, {})
        other = next(iter(pairing.values()), call)
        pairing[rank] = call
        if _arguments(call) != _arguments(other):
            self._keep(pairing, frozenset({(c.op, c.where, c.origin) for c in (call, other)}))
        if len(pairing) >= parties:
            del self._open[key]
        elif len(self._open) > MAX_OPEN:
            del self._open[next(iter(self._open))]

    def _keep(self, pairing: Pairing, kind: Hashable) -> None:
        known = kind in self._kinds or any(pairing is kept for kept in self.disagreements)
        if not known and len(self.disagreements) < MAX_DISAGREEMENTS:
            self._kinds.add(kind)
            self.disagreements.append(pairing)


def _arguments(call: Collective) -> tuple[object, ...]:
    if call.is_message:
        return call.shapes, call.dtype
    return call.arguments
