"""All that is known of one run: a fold over its events."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from msgspec.structs import replace

from nbdist.protocol import events as ev
from nbdist.protocol.records import Collective, Group
from nbdist.protocol.verdict import Verdict
from nbdist.state.gpu_owners import GpuOwners
from nbdist.state.ledger import Ledger
from nbdist.state.rank import RankState
from nbdist.state.timeline import Point, Timeline

Status = Literal["starting", "running", "paused", "hung", "failed", "finished", "stopped"]

TIMELINE_STEP = 0.2  # seconds; with many nodes, their samples share one point
MOST_PLOTTED_AT_ONCE = 64  # ranks; with more, a point for each one's stage would cost too much


@dataclass(frozen=True)
class Wait:
    """Some ranks cannot get past a collective until others join it."""

    ranks: tuple[int, ...]
    call: Collective
    missing: tuple[int, ...]
    seconds: float = 0.0  # leaves out the time for which the missing ranks were paused
    hopeless: bool = False  # the missing ranks can never come


@dataclass
class NodeState:
    host: str
    pid: int
    sample: ev.Sampled | None = None
    first_sample: ev.Sampled | None = None  # from before the ranks started
    sampled_at: float = 0.0
    owners: GpuOwners = field(default_factory=GpuOwners)
    cleared: bool = False  # its ranks were ended, and `sample` is from after that
    failure: ev.LaunchFailed | None = None
    notes: list[ev.Note] = field(default_factory=list)


@dataclass
class Muster:
    """Nodes that come over the network: who is still awaited, and how they can come."""

    engine: str
    address: str
    machines: int = 0  # 0 where processes attach, whose machines nobody has counted
    timeout: float = 0.0
    since: float | None = 0.0  # when the wait began; None while a scheduler has the nodes queued
    awaited: list[int] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)  # for the user to run
    queue: str | None = None
    ending: str | None = None  # the scheduler's word on why the nodes are gone
    unseen: dict[str, tuple[int, ...]] = field(default_factory=dict)  # members, by group


@dataclass
class RunState:
    title: str  # the script's name
    command: str
    device: Literal["cuda", "cpu"]
    ranks: list[RankState]
    nodes: dict[int, NodeState] = field(default_factory=dict)
    lost_nodes: dict[int, str] = field(default_factory=dict)  # with what is known of why
    muster: Muster | None = None
    groups: dict[str, Group] = field(default_factory=dict)
    ledger: Ledger = field(default_factory=Ledger)
    notices: list[str] = field(default_factory=list)
    timeline: Timeline = field(default_factory=Timeline)
    broken: list[int] = field(default_factory=list)  # failed and dead ranks, first failure first
    now: float = 0.0  # seconds since the launch
    version: int = 0  # grows with every change
    stopped: bool = False
    shares_gpus: bool = False  # several ranks are on one GPU on purpose
    releasing: bool = False  # it is stopped, and its nodes have yet to say that the memory is free

    # What `nbdist.diagnose` last made of the above. The cluster keeps these up to date.
    waits: list[Wait] = field(default_factory=list)
    verdict: Verdict | None = None  # None while there is nothing to say
    warnings: list[Verdict] = field(default_factory=list)  # from the check of the machine

    @property
    def status(self) -> Status:
        if self.broken or (self.verdict is not None and self.verdict.outcome == "failed"):
            return "failed"
        if self.verdict is not None and self.verdict.outcome == "hung":
            return "hung"
        phases = {rank.phase for rank in self.ranks} - {"absent"} or {"starting"}
        if phases == {"finished"}:
            return "finished"
        if self.stopped:
            return "stopped"
        if "starting" in phases:
            return "starting"
        running = {rank.rank for rank in self.ranks if rank.phase == "running"}
        return "paused" if "paused" in phases and running <= self.waiting else "running"

    @property
    def waiting(self) -> set[int]:
        return {rank for wait in self.waits for rank in wait.ranks}

    @property
    def stuck(self) -> set[int]:
        return {rank for wait in self.waits if wait.hopeless for rank in wait.ranks}

    @property
    def host_pids(self) -> set[int]:
        """Under which NVML lists the living ranks, where those are not their own."""
        known = (pair for node in self.nodes.values() for pair in node.owners.host_pids.items())
        return {pid for rank, pid in known if self.ranks[rank].alive and not self.stopped}

    @property
    def backend(self) -> str:
        """The default group's backend, or the one to expect until there is a group."""
        expected = "nccl" if self.device == "cuda" else "gloo"
        return next((group.backend for group in self.groups.values() if group.backend), expected)

    @property
    def common_stages(self) -> list[str]:
        """The stages that every rank completed, in order, each named once."""
        reached = Counter(stage for rank in self.ranks for stage in set(rank.completed))
        in_order = dict.fromkeys(self.ranks[0].completed if self.ranks else ())
        return [stage for stage in in_order if reached[stage] == len(self.ranks)]

    def tell(self, notice: str) -> None:
        if notice not in self.notices:
            self.notices.append(notice)
            self.version += 1

    def apply(self, event: ev.Event, now: float, *, rank: int | None = None, node: int = 0) -> None:
        """Fold in an event about `rank`, or about `node` itself when there is no rank."""
        self.now = now
        self.version += 1
        if isinstance(event, ev.Notice):
            self.tell(event.text)
        elif rank is None:
            self._apply_to_node(event, node)
        else:
            self._apply_to_rank(event, self.ranks[rank], node)

    def _apply_to_rank(self, event: ev.Event, rank: RankState, node: int) -> None:
        rank.node = node
        if isinstance(event, ev.Pulse | ev.Silent | ev.Exited):
            for call in filter(rank.is_new, event.collectives):
                self.ledger.enter(rank.rank, call, self.groups.get(call.group))
        rank.apply(event, self.now)
        match event:
            case ev.Recovered():
                self.ledger = Ledger()
            case ev.GroupJoined():
                self.groups.setdefault(event.group.key, event.group)
            case ev.TimeoutChanged() if event.group in self.groups:
                self.groups[event.group] = replace(self.groups[event.group], timeout=event.seconds)
            case ev.StageEnded() | ev.StageAmended():
                stage = rank.stages[-1].stage
                new = self.timeline.mark(stage, rank.completed.count(stage), self.now)
                if new or len(self.ranks) <= MOST_PLOTTED_AT_ONCE:
                    self._plot()  # or a quick stage's memory would show after its mark
            case ev.Failed() | ev.Exited():
                if rank.phase in ("failed", "dead") and rank.rank not in self.broken:
                    self.broken.append(rank.rank)

    def _apply_to_node(self, event: ev.Event, index: int) -> None:
        match event:
            case ev.Joined():
                self.nodes[index] = NodeState(event.host, event.pid)
            case ev.LaunchFailed():
                self.nodes[index].failure = event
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
        for rank, resident in sample.resident.items():
            self.ranks[rank].resident = resident
            self.ranks[rank].seen_suspended = rank in sample.suspended
        points = self.timeline.points
        if not points or self.now - points[-1].time >= TIMELINE_STEP:
            self._plot()

    def _plot(self) -> None:
        if not self.timeline.of_tensors and self._counts_tensors():
            self.timeline.switch_to_tensors()
        plotted = {rank.rank: self.plotted_bytes(rank) for rank in self.ranks}
        if used := {rank: count for rank, count in plotted.items() if count is not None}:
            self.timeline.add(Point(self.now, used))

    def plotted_bytes(self, rank: RankState) -> int | None:
        """Tensor bytes where they are counted (on CUDA, or under a limit), else host memory."""
        if not rank.alive:
            return None
        return rank.memory.allocated if self.timeline.of_tensors else rank.resident

    def _counts_tensors(self) -> bool:
        return self.device == "cuda" or any(r.memory.allocated is not None for r in self.ranks)
