"""Where a rank stands among its collectives, for ordering its accesses against other ranks'."""

from nbdist.protocol.files import Moment, Received
from nbdist.protocol.records import Collective
from nbdist.rank.core.groups import Groups

MOST_KINDS = 32  # of calls; a forgotten one counts as ordering the ranks

_FROM_THE_ROOT = ("broadcast", "scatter")
_TO_THE_ROOT = ("reduce", "gather")


class Moments:
    def __init__(self, groups: Groups) -> None:
        self.last: Collective | None = None
        self._groups = groups
        self._latest: dict[tuple[str, str, int | None, int], int] = {}  # the newest last
        self._now: Moment | None = None

    def passed(self, call: Collective) -> None:
        kind = (call.group, call.op, call.peer, call.tag)
        self._latest.pop(kind, None)
        self._latest[kind] = call.seq
        if len(self._latest) > MOST_KINDS:
            del self._latest[next(iter(self._latest))]
        self.last, self._now = call, None

    def now(self) -> Moment:
        moment = self._now = self._now or self._work_out()
        return moment

    def _work_out(self) -> Moment:
        if self.last is None:
            return Moment({})
        own_ranks = {m.group.key: m.group.ranks[group.rank()] for m, group in self._groups.live()}
        issued: dict[str, int] = {}
        received = []
        for (group, op, peer, tag), seq in reversed(list(self._latest.items())):
            own = own_ranks.get(group)
            routes = {"send": f"{group}:{own}>{peer}#{tag}", "recv": f"{group}:{peer}>{own}#{tag}"}
            lane = routes.get(op, group)
            issued.setdefault(lane, seq)
            if _waits_for_others(op, peer, own):
                received.append(Received(lane, seq, mutual=peer is None and op != "recv"))
        return Moment(issued, tuple(received), (self.last.group, self.last.seq))


def _waits_for_others(op: str, root: int | None, own: int | None) -> bool:
    if op in _FROM_THE_ROOT:
        return own != root
    if op in _TO_THE_ROOT:
        return own in (root, None)  # unknown once the group is destroyed
    return op != "send"
