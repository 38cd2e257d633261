"""A job that something else has started, whose processes may attach and exit at any time."""

from msgspec.structs import replace

from nbdist.cluster.sessions.rank_map import GroupRankMap
from nbdist.cluster.sessions.remote_base import NetworkedSession
from nbdist.cluster.transport.hub import Arrival, Hub
from nbdist.diagnose.live.attached import thread_notice
from nbdist.launching import LaunchSpec
from nbdist.launching.engines.attached import AttachedEngine
from nbdist.launching.engines.base import Engine
from nbdist.machine.addresses import Endpoint
from nbdist.protocol import events as ev
from nbdist.protocol import run_events as run
from nbdist.protocol.commands import Goal
from nbdist.protocol.nodes import Admit, AttachRequested, Caller, ExitedUnobserved, GroupPosition
from nbdist.protocol.program import RankPlan, Watch
from nbdist.protocol.verdict import Verdict
from nbdist.state import RankState

MOST_RANKS = 16_384
MOST_RENUMBERINGS = 4  # that are shown

_TIMED_OUT = ("failed", "collective-timeout")
_VANISHED = (
    "Rank {rank} exited without reporting and may have been killed. It counts as finished because "
    "nbdist cannot read an attached process's exit status: check the launcher's log."
)


class AttachedSession(NetworkedSession):
    def _start_engine(self, spec: LaunchSpec, address: Endpoint, hub: Hub) -> Engine:
        return AttachedEngine(address, public=not spec.command)

    def serves(self, spec: LaunchSpec) -> bool:
        return False

    def _launch(self, spec: LaunchSpec, warm: bool) -> None:
        self._rank_map = GroupRankMap()
        self._reserved = 0  # the ranks below this belong to processes that know their number
        self._renumbered = 0
        self._kept: Verdict | None = None
        self._out_of_reach.clear()
        if spec.command:
            lines = []
        else:
            lines = self._engine.instructions(())
        self.record(run.Listening(str(self.address)))
        self.record(run.NodesAwaited([], lines))
        self._grow(spec.nproc)
        for node in self._present:
            self._add_node(node)

    def _grow(self, count: int) -> None:
        if count > len(self.state.ranks):
            self.record(run.RanksExpected(count))

    def _check_node(self) -> None:
        """There is no node of our own."""

    def _take(self, arrival: Arrival) -> None:
        if not isinstance(arrival.event, ev.Joined):
            super()._take(arrival._replace(run=self._run))

    def _apply(self, node: int, rank: int | None, event: ev.Event) -> None:
        if isinstance(event, AttachRequested):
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
            case ev.RankStatus() | ev.Silent() | ev.Exited():
                if isinstance(event, ev.RankStatus) and event.memory.gpu:
                    self._note_gpu()
                if isinstance(event, ev.RankStatus) and event.unfinished:
                    event = replace(event, unfinished=self._rank_map.translate(event.unfinished))
                calls = tuple(map(self._rank_map.translate, event.collectives))
                return replace(event, collectives=calls)
            case GroupPosition():
                self._map_group(rank, event)
            case Caller() if notice := thread_notice(event):
                self.tell(notice)
            case ExitedUnobserved():
                self.tell(_VANISHED.format(rank=rank.rank))
        return event

    def _map_group(self, rank: RankState, member: GroupPosition) -> None:
        group, unseen = self._rank_map.add(rank.rank, member)
        mapped = run.GroupMapped(group, unseen, member.earlier_calls)
        self.record(mapped, node=rank.node, rank=rank.rank)

    def _note_gpu(self) -> None:
        if self.state.device != "cuda":
            self.record(run.GpuSeen())

    def _admit(self, node: int, request: AttachRequested) -> None:
        self._make_way()
        state, index = self.state, self._place(request)
        self.record(run.RankAdmitted(request.pid, request.title), node=node, rank=index)
        if request.on_gpu:
            self._note_gpu()
        if all(rank.phase != "absent" for rank in state.ranks):
            self.record(run.NodesAwaited([], []))
        if request.rank not in (None, index) and self._renumbered < MOST_RENUMBERINGS:
            self._renumbered += 1
            host = self._hellos[node].host
            self.tell(
                f"Rank {index} is pid {request.pid} on {host}, whose own rank is {request.rank}."
            )
        hold, goal = self.spec.options.hold, self._goal
        to_pause = goal not in (None, Goal())  # which was asked for before this process came
        watch = Watch(hold_at_start=hold or to_pause, hold_on_failure=hold)
        plan = RankPlan(index, len(state.ranks), state.device, self.spec.program, {}, watch)
        self._send(node, Admit(request.pid, plan))
        if goal is not None:
            self.move([index], goal)

    def _make_way(self) -> None:
        """Once every process has gone, the next to attach begins a new job."""
        state = self.state
        came = [rank for rank in state.ranks if rank.phase != "absent"]
        if came and all(rank.exit for rank in came) and not (self.spec.command and state.verdict):
            if state.verdict:
                before = [f"The job before this one: {state.verdict.summary}"]
            else:
                before = []
            self.start(self.spec, warm=False, notices=before)

    def _place(self, request: AttachRequested) -> int:
        """Its own number if that is free, so that ranks are called what their job calls them."""
        ranks = self.state.ranks
        own = None
        if 0 <= (request.rank or 0) < MOST_RANKS:
            own = request.rank
        if own is not None and (own >= len(ranks) or ranks[own].phase == "absent"):
            size = min(max(own + 1, request.world_size or 0), MOST_RANKS)
            self._reserved = max(self._reserved, size)
            self._grow(size)
            return own
        free = (rank.rank for rank in ranks[self._reserved :] if rank.phase == "absent")
        index = next(free, len(ranks))
        self._grow(index + 1)
        return index

    def _standing(self, verdict: Verdict | None) -> Verdict | None:
        if verdict is not None and (verdict.outcome, verdict.cause) == _TIMED_OUT:
            self._kept = self._kept or verdict  # the late rank will yet make its call, and fail
        return self._kept or verdict
