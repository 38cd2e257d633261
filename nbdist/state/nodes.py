"""What is known of a run's nodes, and of those that have yet to join."""

from dataclasses import dataclass, field

from nbdist.protocol import events as ev
from nbdist.protocol import run_events as run
from nbdist.protocol.run_events import NodeEnded
from nbdist.state.gpu_owners import GpuOwners


@dataclass
class NodeState:
    host: str
    pid: int
    sample: ev.Sampled | None = None
    first_sample: ev.Sampled | None = None  # from before the ranks started
    sampled_at: float = 0.0
    owners: GpuOwners = field(default_factory=GpuOwners)
    throttled: dict[str, tuple[str, ...]] = field(default_factory=dict)  # when a GPU last worked
    cleared: bool = False  # its ranks were ended, and `sample` is from after that
    failure: ev.LaunchFailed | None = None
    notes: list[ev.Note] = field(default_factory=list)


@dataclass
class JoinStatus:
    """Nodes that come over the network: who is still awaited, and how they can come."""

    address: str
    machines: int = 0  # 0 where processes attach, whose machines nobody has counted
    timeout: float = 0.0
    since: float | None = 0.0  # when the wait began; None while a scheduler has the nodes queued
    awaited: list[int] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)  # for the user to run
    queue: str | None = None
    ending: NodeEnded | None = None  # the scheduler's word on why the nodes are gone
    unseen: dict[str, tuple[int, ...]] = field(default_factory=dict)  # members, by group

    def apply(self, event: run.RunEvent, now: float) -> None:
        match event:
            case run.NodesAwaited():
                self.awaited, self.lines = event.nodes, event.lines
            case run.QueueChanged():
                self.queue = event.reason
                self.since = None if event.reason else now
            case run.AllNodesEnded():
                self.ending = event.ending
            case run.GroupMapped() if event.unseen:
                self.unseen[event.group.key] = event.unseen
            case run.GroupMapped():
                self.unseen.pop(event.group.key, None)
            case run.Stopped():
                self.lines, self.queue = [], None
