"""A job that something else has started, whose processes come and go as they please."""

from msgspec.structs import replace

from nbdist.cluster.hub import Arrival, Hub
from nbdist.cluster.networked import NetworkedSession
from nbdist.cluster.seating import Seating
from nbdist.diagnose.live.attached import thread_notice
from nbdist.launching import LaunchSpec
from nbdist.launching.engines.attached import AttachedEngine
from nbdist.launching.engines.base import Engine
from nbdist.machine.addresses import Endpoint
from nbdist.protocol import events as ev
from nbdist.protocol.nodes import Admit, Caller, Knocked, Seated, Vanished
from nbdist.protocol.program import RankPlan
from nbdist.protocol.verdict import Verdict
from nbdist.state import Muster, RankState

MOST_RANKS = 16_384
MOST_RENUMBERINGS = 4  # that are shown

_TIMED_OUT = ("failed", "collective-timeout")
_VANISHED = (
    "A process ended without a word, as when its job kills it. Only its parent knows its exit "
    "status, so it shows as finished."
)


class AttachedSession(NetworkedSession):
    def _start_engine(self, spec: LaunchSpec, address: Endpoint, hub: Hub) -> Engine:
        return AttachedEngine(address, public=not spec.command)

    def serves(self, spec: LaunchSpec) -> bool:
        return False

    def _launch(self, spec: LaunchSpec, warm: bool) -> None:
        self._seating = Seating()
        self._reserved = 0  # the ranks below this belong to processes that know their number
        self._renumbered = 0
        self._kept: Verdict | None = None
        self._out_of_reach.clear()
        lines = [] if spec.command else self._engine.instructions(())
        self.state.muster = self._muster = Muster("attached", str(self.address), lines=lines)
        self.state.ranks.clear()
        self._grow(spec.nproc)
        for node in self._present:
            self._enrol(node)

    def _grow(self, count: int) -> None:
        ranks = self.state.ranks
        ranks += [RankState(rank, node=-1, phase="absent") for rank in range(len(ranks), count)]

    def _check_node(self) -> None:
        """There is no node of our own."""

    def _take(self, arrival: Arrival) -> None:
        if not isinstance(arrival.event, ev.Joined):
            super()._take(arrival._replace(run=self._run))

    def _apply(self, node: int, rank: int | None, event: ev.Event) -> None:
        if isinstance(event, Knocked):
            self._admit(node, event)
            return
        if isinstance(event, ev.Sampled):  # it may be of an earlier job's ranks
            known = len(self.state.ranks)
            event = replace(event, resident={r: n for r, n in event.resident.items() if r < known})
        elif rank is not None:
            event = self._prepare(self.state.ranks[rank], event)
        super()._apply(node, rank, event)

    def _prepare(self, rank: RankState, event: ev.Event) -> ev.Event:
        state = self.state
        if isinstance(event, ev.Failed | ev.Exited) and state.status == "hung":
            self._kept = self._kept or state.verdict  # its end is not the reason for its hang
        match event:
            case ev.Pulse() | ev.Silent() | ev.Exited():
                if isinstance(event, ev.Pulse) and event.memory.gpu:
                    state.device = "cuda"
                if isinstance(event, ev.Pulse) and event.unfinished:
                    event = replace(event, unfinished=self._seating.translate(event.unfinished))
                calls = tuple(map(self._seating.translate, event.collectives))
                return replace(event, collectives=calls)
            case Seated():
                self._seat(rank, event)
            case Caller() if notice := thread_notice(event):
                state.tell(notice)
            case Vanished():
                state.tell(_VANISHED)
            case ev.Resumed() if rank.failure is not None:  # the job has dealt with the error
                rank.failure = None
                state.broken.remove(rank.rank)
        return event

    def _seat(self, rank: RankState, seated: Seated) -> None:
        group, unseen = self._seating.seat(rank.rank, seated)
        self.state.groups[group.key] = group
        self._muster.unseen[group.key] = unseen
        if not unseen:
            del self._muster.unseen[group.key]
        if seated.earlier_calls:
            rank.issued[group.key, "", None, 0] = seated.earlier_calls

    def _admit(self, node: int, knock: Knocked) -> None:
        self._make_way()
        state, index = self.state, self._place(knock)
        if all(rank.phase == "absent" for rank in state.ranks):
            state.title = knock.title
        rank = state.ranks[index]
        rank.node, rank.pid = node, knock.pid
        rank.enter("starting", self.now())
        state.device = "cuda" if knock.on_gpu else state.device
        if all(rank.phase != "absent" for rank in state.ranks):
            self._muster.lines = []
        if knock.rank not in (None, index) and self._renumbered < MOST_RENUMBERINGS:
            self._renumbered += 1
            host = self._hellos[node].host
            state.tell(
                f"Rank {index} is pid {knock.pid} on {host}, whose own rank is {knock.rank}."
            )
        state.version += 1
        plan = RankPlan(index, len(state.ranks), state.device, self.spec.program, {})
        self._send(node, Admit(knock.pid, plan))

    def _make_way(self) -> None:
        """Once every process has gone, one that knocks begins a new job."""
        state = self.state
        came = [rank for rank in state.ranks if rank.phase != "absent"]
        if came and all(rank.exit for rank in came) and not (self.spec.command and state.verdict):
            before = [f"The job before this one: {state.verdict.summary}"] if state.verdict else []
            self.start(self.spec, warm=False, notices=before)

    def _place(self, knock: Knocked) -> int:
        """Its own number if that is free, so that ranks are called what their job calls them."""
        ranks = self.state.ranks
        own = knock.rank if 0 <= (knock.rank or 0) < MOST_RANKS else None
        if own is not None and (own >= len(ranks) or ranks[own].phase == "absent"):
            size = min(max(own + 1, knock.world_size or 0), MOST_RANKS)
            self._reserved = max(self._reserved, size)
            self._grow(size)
            return own
        free = (rank.rank for rank in ranks[self._reserved :] if rank.phase == "absent")
        index = next(free, len(ranks))
        self._grow(index + 1)
        return index

    def _review(self) -> None:
        super()._review()
        verdict = self.state.verdict
        if verdict is not None and (verdict.outcome, verdict.cause) == _TIMED_OUT:
            self._kept = self._kept or verdict  # the late rank will yet make its call, and fail
        if self._kept is not None and not self.state.stopped:
            self.state.verdict = self._kept
