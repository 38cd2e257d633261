"""All that is known of one run: a fold over its events."""

import signal
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from msgspec.structs import replace

from nbdist.protocol import events as ev
from nbdist.protocol import run_events as run
from nbdist.protocol.breakpoints import Breakpoint
from nbdist.protocol.devices import DeviceKind, backend_for
from nbdist.protocol.files import FileAccess
from nbdist.protocol.jobs import JobEnded
from nbdist.protocol.records import QUEUE_DEPTH, Group
from nbdist.protocol.routes import Route, RouteTaken
from nbdist.protocol.run_events import Abilities, Entry, NodeEnded, Wait
from nbdist.protocol.setup import Settings
from nbdist.protocol.source import SourceFiles
from nbdist.protocol.steps import Steps
from nbdist.protocol.verdict import Verdict
from nbdist.state.file_races import Access, FileRaces
from nbdist.state.job import JobState
from nbdist.state.matcher import CollectiveMatcher
from nbdist.state.memory_history import MemoryHistory, Point
from nbdist.state.nodes import JoinStatus, NodeState
from nbdist.state.rank import Phase, RankState
from nbdist.state.steps import StepHistory

Status = Literal["starting", "running", "paused", "hung", "failed", "finished", "stopped"]

TIMELINE_STEP = 0.2  # seconds; with many nodes, their samples share one point
KEPT_BY_ALL_RANKS = 2**16  # collectives
MOST_PLOTTED_AT_ONCE = 64  # ranks; with more, a point for each one's stage would cost too much


class RankBefore(NamedTuple):
    """How a rank stood when its node was lost, in case that comes back."""

    phase: Phase
    pause: ev.Paused | None
    blocked_since: float | None


@dataclass
class RunState:
    title: str  # the script's name
    command: str
    device: DeviceKind
    ranks: list[RankState]
    nodes: dict[int, NodeState] = field(default_factory=dict)
    lost_nodes: dict[int, NodeEnded] = field(default_factory=dict)
    out_of_reach: dict[int, RankBefore] = field(default_factory=dict)  # by rank
    abilities: Abilities = field(default_factory=Abilities)
    join_status: JoinStatus | None = None
    job: JobState | None = None
    groups: dict[str, Group] = field(default_factory=dict)
    routes: dict[int, Route] = field(default_factory=dict)  # by the key that collectives carry
    matcher: CollectiveMatcher = field(default_factory=CollectiveMatcher)
    file_races: FileRaces = field(default_factory=FileRaces)
    notices: list[str] = field(default_factory=list)
    notices_while_live: set[str] = field(default_factory=set)
    breakpoints: tuple[Breakpoint, ...] = ()
    memory_history: MemoryHistory = field(default_factory=MemoryHistory)
    steps: StepHistory = field(default_factory=StepHistory)
    sources: dict[str, str] = field(default_factory=dict)  # all of `SourceFiles.files`
    source_checksums: dict[str, int] = field(default_factory=dict)  # of those too large for that
    settings: dict[str, dict[str, str]] = field(default_factory=dict)  # rank 0's, by section
    failed_ranks: list[int] = field(default_factory=list)  # dead ones too, the earliest first
    now: float = 0.0  # seconds since the launch
    version: int = 0  # grows with every change
    stopped: bool = False
    shares_gpus: bool = False  # several ranks are on one GPU on purpose
    ignored: tuple[str, ...] = ()  # silent causes that the user does not want reported
    releasing: bool = False  # it is stopped, and its nodes have yet to say that the memory is free
    interrupted_hang: Verdict | None = None
    recording: str | None = None  # the file's name, if that is all there is of the run

    # What `nbdist.diagnose` last made of the above. The cluster keeps these up to date.
    waits: list[Wait] = field(default_factory=list)
    verdict: Verdict | None = None  # None while there is nothing to say
    remarks: list[Verdict] = field(default_factory=list)  # findings that leave the outcome as it is
    warnings: list[Verdict] = field(default_factory=list)  # from the check of the machine

    @property
    def status(self) -> Status:
        if self.failed_ranks or (self.verdict is not None and self.verdict.outcome == "failed"):
            return "failed"
        if self.verdict is not None and self.verdict.outcome == "hung" and not self.verdict.freed:
            return "hung"
        phases = {rank.phase for rank in self.ranks} - {"absent"} or {"starting"}
        if self.job is not None and self.job.code is not None and not self.ranks:
            return "finished"
        if phases == {"finished"} and not self.job_goes_on:
            return "finished"
        if self.stopped:
            return "stopped"
        if "starting" in phases:
            return "starting"
        running = {rank.rank for rank in self.ranks if rank.phase == "running"}
        if "paused" in phases and running <= self.waiting:
            return "paused"
        return "running"

    @property
    def furthest_step(self) -> int:
        return max((rank.step for rank in self.ranks), default=0)

    @property
    def job_goes_on(self) -> bool:
        return self.job is not None and self.job.code is None

    @property
    def waiting(self) -> set[int]:
        return {rank for wait in self.waits for rank in wait.ranks}

    @property
    def stuck(self) -> set[int]:
        return {rank for wait in self.waits if wait.deadlocked for rank in wait.ranks}

    @property
    def host_pids(self) -> set[int]:
        """Under which NVML lists the living ranks, where those are not their own."""
        known = (pair for node in self.nodes.values() for pair in node.owners.host_pids.items())
        return {pid for rank, pid in known if self.ranks[rank].alive and not self.stopped}

    @property
    def backend(self) -> str:
        """The default group's backend, or the one to expect until there is a group."""
        expected = backend_for(self.device)
        return next((group.backend for group in self.groups.values() if group.backend), expected)

    @property
    def common_stages(self) -> list[str]:
        """The stages that every rank completed, in order, each named once."""
        reached = Counter(stage for rank in self.ranks for stage in set(rank.completed))
        if not self.ranks:
            return []
        in_order = dict.fromkeys(self.ranks[0].completed)
        return [stage for stage in in_order if reached[stage] == len(self.ranks)]

    def advance(self, now: float) -> None:
        """Time passes without an event."""
        self.now = now

    def apply(
        self, event: ev.Event | run.RunEvent, now: float, *, rank: int | None = None, node: int = 0
    ) -> None:
        """Fold in an event about `rank`, or else about `node` or the whole run."""
        self.now = now
        self.version += 1
        if isinstance(event, run.RunEvent):
            self._apply_to_run(event, node, rank)
        elif isinstance(event, ev.Notice):
            if event.repeated or event.text not in self.notices:
                self.notices.append(event.text)
            if event.while_live:
                self.notices_while_live.add(event.text)
        elif rank is None:
            self._apply_to_node(event, node)
        else:
            self._apply_to_rank(event, self.ranks[rank], node)

    def _apply_to_run(self, event: run.RunEvent, node: int, rank: int | None) -> None:
        match event:
            case run.Judged():
                self.waits, self.verdict, self.remarks = event.waits, event.verdict, event.remarks
                self._mark_findings()
            case run.MachineChecked():
                self.warnings = event.warnings
            case run.BreakpointsChanged():
                self.breakpoints = event.breakpoints
            case run.Releasing():
                self.releasing = event.under_way
            case run.HangInterrupted():
                self.interrupted_hang = event.verdict
            case run.Stopped():
                self._stop()
            case run.FramesRead() if rank is not None:
                self.ranks[rank].frames_read = event
            case run.RecordingOpened():
                self.recording, self.releasing = event.name, False
                self.abilities = replace(
                    self.abilities, owns_ranks=False, can_pause=False, can_restart=False
                )
            case run.OutputMasked() if rank is not None:
                self.ranks[rank].output.rewrite(event.text)
            case run.OrphanKilled() if rank is not None:
                self.ranks[rank].exit = ev.Exited(-signal.SIGKILL)
            case run.InJob():
                self.job = JobState(event.title, event.command)
                self.job.output.write(event.output)
            case run.LaunchRefused() if self.job is not None:
                self.job.refusal = event.verdict
            case run.OutputMasked() if self.job is not None:
                self.job.output.rewrite(event.text)
            case run.Listening():
                self.join_status = JoinStatus(event.address, event.machines, event.timeout)
            case run.RanksPlaced():
                self._place_ranks(event)
            case run.NodeLeft():
                self.nodes.pop(node, None)
            case run.NodeLost():
                self._lose_node(node, event.ending)
            case run.NodeReturned():
                self._regain_node(node)
            case run.RanksExpected():
                numbers = range(len(self.ranks), event.world_size)
                self.ranks += [RankState(number, node=-1, phase="absent") for number in numbers]
            case run.RankAdmitted() if rank is not None:
                self._admit(self.ranks[rank], node, event)
            case run.GpuSeen():
                self.device = "cuda"
            case run.GroupMapped() if rank is not None:
                self.groups[event.group.key] = event.group
                if event.earlier_calls:
                    self.ranks[rank].issued[event.group.key, "", None, 0] = event.earlier_calls
        if self.join_status is not None:
            self.join_status.apply(event, self.now)

    def _mark_findings(self) -> None:
        found = [self.verdict, *self.verdict.also] if self.verdict else []
        causes = [verdict.cause for verdict in found if verdict.cause]
        self.steps.note_findings(causes, self.furthest_step)

    def _stop(self) -> None:
        self.stopped = True
        self.notices = [text for text in self.notices if text not in self.notices_while_live]
        for rank in self.ranks:
            rank.cell = None
            if rank.phase in ("starting", "running", "paused"):
                rank.enter("stopped", self.now)

    def _place_ranks(self, placed: run.RanksPlaced) -> None:
        self.device, self.shares_gpus = placed.device, placed.shares_gpus
        each = placed.world_size // placed.machines
        kept = min(QUEUE_DEPTH, max(32, KEPT_BY_ALL_RANKS // placed.world_size))
        self.ranks[:] = [
            RankState(rank, node=rank // each, collectives=deque(maxlen=kept))
            for rank in range(placed.world_size)
        ]

    def _lose_node(self, node: int, ending: NodeEnded) -> None:
        self.lost_nodes.setdefault(node, ending)
        if ending.kind != "unreachable":  # the run is stopped next
            return
        for rank in self.ranks:
            if rank.node != node or not rank.alive:
                continue
            self.out_of_reach[rank.rank] = RankBefore(rank.phase, rank.pause, rank.blocked_since)
            if rank.phase in ("finished", "failed"):
                rank.exit = ev.Exited(0)  # how it ended is known, and stays as it is
            else:
                rank.enter("dead", self.now)

    def _regain_node(self, node: int) -> None:
        self.lost_nodes.pop(node, None)
        for rank in self.ranks:
            if rank.node == node and (before := self.out_of_reach.pop(rank.rank, None)):
                rank.exit = None
                rank.enter(before.phase, self.now)
                rank.pause, rank.blocked_since = before.pause, before.blocked_since

    def _admit(self, rank: RankState, node: int, admitted: run.RankAdmitted) -> None:
        if all(other.phase == "absent" for other in self.ranks):
            self.title = admitted.title
        rank.node, rank.pid = node, admitted.pid
        rank.enter("starting", self.now)

    def _apply_to_rank(self, event: ev.Event, rank: RankState, node: int) -> None:
        rank.node = node
        if isinstance(event, ev.RankStatus | ev.Silent | ev.Exited):
            for call in filter(rank.is_new, event.collectives):
                self.matcher.enter(rank.rank, call, self.groups.get(call.group))
        rank.apply(event, self.now)
        match event:
            case ev.Recovered():
                self.matcher = CollectiveMatcher()
            case Steps():
                self.steps.add(rank.rank, event, len(self.ranks), self.groups)
            case SourceFiles():
                self.sources |= event.files
                self.source_checksums |= event.too_large
            case Settings():
                self.settings[event.section] = event.values
            case FileAccess():
                self.file_races.enter(Access(rank.rank, node, event))
            case RouteTaken():
                self.routes.setdefault(event.key, event.route)
            case ev.GroupJoined():
                self.groups.setdefault(event.group.key, event.group)
            case ev.GroupNamed() if (group := self.groups.get(event.group)) and not group.dimension:
                self.groups[event.group] = replace(group, dimension=event.dimension)
            case ev.TimeoutChanged() if event.group in self.groups:
                self.groups[event.group] = replace(self.groups[event.group], timeout=event.seconds)
            case ev.StageEnded() | ev.StageAmended():
                stage = rank.stages[-1].stage
                new = self.memory_history.mark(stage, rank.completed.count(stage), self.now)
                if new or len(self.ranks) <= MOST_PLOTTED_AT_ONCE:
                    self._plot()  # or a quick stage's memory would show after its mark
            case ev.Resumed() if rank.rank in self.failed_ranks:
                self.failed_ranks.remove(rank.rank)
            case ev.Failed() | ev.Exited():
                if rank.phase in ("failed", "dead") and rank.rank not in self.failed_ranks:
                    self.failed_ranks.append(rank.rank)

    def _apply_to_node(self, event: ev.Event, index: int) -> None:
        match event:
            case ev.Joined():
                self.nodes[index] = NodeState(event.host, event.pid)
            case ev.LaunchFailed():
                self.nodes[index].failure = event
            case ev.Output() if self.job is not None:
                self.job.output.write(event.text)
            case JobEnded() if self.job is not None:
                self.job.code = event.code
            case ev.Sampled():
                self._sampled(event, index)
            case ev.Cleared(sample=ev.Sampled() as sample) if index in self.nodes:
                node = self.nodes[index]
                node.sample, node.cleared = node.owners.named(sample), True
            case ev.Note():
                self.nodes[index].notes.append(event)

    def _sampled(self, sample: ev.Sampled, index: int) -> None:
        node = self.nodes[index]
        first = node.first_sample or sample
        node.owners.learn(sample, first, [self.ranks[rank] for rank in sample.resident])
        node.sample, node.first_sample = node.owners.named(sample), node.owners.named(first)
        node.sampled_at = self.now
        working = (gpu for gpu in sample.gpus if gpu.uuid and gpu.utilisation != 0)
        node.throttled |= {gpu.uuid or "": gpu.throttled for gpu in working}
        for rank, resident in sample.resident.items():
            self.ranks[rank].resident = resident
            self.ranks[rank].seen_suspended = rank in sample.suspended
        points = self.memory_history.points
        if not points or self.now - points[-1].time >= TIMELINE_STEP:
            self._plot()

    def _plot(self) -> None:
        if not self.memory_history.of_tensors and self._counts_tensors():
            self.memory_history.switch_to_tensors()
        plotted = {rank.rank: self.plotted_bytes(rank) for rank in self.ranks}
        if used := {rank: count for rank, count in plotted.items() if count is not None}:
            self.memory_history.add(Point(self.now, used))

    def plotted_bytes(self, rank: RankState) -> int | None:
        """Tensor bytes where they are counted (on CUDA, or under a limit), else host memory."""
        if not rank.alive:
            return None
        if self.memory_history.of_tensors:
            return rank.memory.allocated
        return rank.resident

    def _counts_tensors(self) -> bool:
        return self.device == "cuda" or any(r.memory.allocated is not None for r in self.ranks)


def new_state(started: run.RunStarted) -> RunState:
    ranks = [RankState(rank) for rank in range(started.world_size)]
    return RunState(
        started.title,
        started.command,
        started.device,
        ranks,
        abilities=started.abilities,
        shares_gpus=started.shares_gpus,
        ignored=started.ignored,
    )


def replay(entries: Iterable[Entry]) -> RunState:
    """The state of the run that these entries are of."""
    remaining = iter(entries)
    started = next(remaining).event
    assert isinstance(started, run.RunStarted)
    state = new_state(started)
    for time, node, rank, event in remaining:
        state.apply(event, time, rank=rank, node=node)
    return state
