"""What the kernel itself finds out or decides about a run.

With the events of ranks and nodes, these are all that changes a `RunState`. They are a family of
their own, so that no node can send one.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import msgspec

from nbdist.protocol.breakpoints import Breakpoint
from nbdist.protocol.devices import DeviceKind
from nbdist.protocol.events import Event
from nbdist.protocol.records import Collective, Group, Record, Stack
from nbdist.protocol.source import FrameVariables
from nbdist.protocol.verdict import Verdict


class Abilities(Record, frozen=True):
    """What nbdist can do with a run. Code asks this, and not how the run was started."""

    owns_ranks: bool = True  # it started them all, so it may free and end them
    can_pause: bool = True  # without being asked to, as when the kernel is interrupted
    can_restart: bool = True
    sees_exit_status: bool = True


class NodeEnded(Record, frozen=True):
    kind: Literal["signal", "exited", "unreachable", "time limit", "cancelled"]
    detail: str  # for the user; rules never read it


@dataclass(frozen=True)
class Wait:
    """Some ranks cannot get past a collective until others join it."""

    ranks: tuple[int, ...]
    call: Collective
    missing: tuple[int, ...]
    seconds: float = 0.0  # leaves out the time for which the missing ranks were paused
    deadlocked: bool = False  # the missing ranks can never come


class RunEvent(msgspec.Struct, frozen=True, tag=True, tag_field="_"):
    pass


class Entry(NamedTuple):
    """One change of a run."""

    time: float  # seconds since the launch, on the kernel's clock
    node: int
    rank: int | None  # None if it is about the node, or about the whole run
    event: Event | RunEvent


# About the whole run


class RunStarted(RunEvent, frozen=True):
    """Always the first."""

    title: str
    command: str
    device: DeviceKind
    world_size: int
    abilities: Abilities
    shares_gpus: bool
    ignored: tuple[str, ...] = ()  # causes


class MachineChecked(RunEvent, frozen=True):
    warnings: list[Verdict]


class Judged(RunEvent, frozen=True):
    waits: list[Wait]
    verdict: Verdict | None
    remarks: list[Verdict] = []


class BreakpointsChanged(RunEvent, frozen=True):
    breakpoints: tuple[Breakpoint, ...]


class Releasing(RunEvent, frozen=True):
    """The wait for the ranks' memory to be free begins or ends."""

    under_way: bool


class HangInterrupted(RunEvent, frozen=True):
    """The ranks of a hung script are about to be freed, which ends the evidence for the verdict."""

    verdict: Verdict


class Stopped(RunEvent, frozen=True):
    pass


class OutputMasked(RunEvent, frozen=True):
    """What is kept of a rank's output, without a value that has turned out to be secret."""

    text: str


class OrphanKilled(RunEvent, frozen=True):
    """The kernel has ended a rank whose node could not."""


# About recordings


class FramesRead(RunEvent, frozen=True):
    """What one would have asked a rank, kept for when it is gone."""

    stacks: tuple[Stack, ...]
    variables: tuple[FrameVariables, ...]  # of the user's frames, the innermost first


class RecordingEnded(RunEvent, frozen=True):
    """The last event of a recording that is whole."""

    verdict: Verdict


class RecordingOpened(RunEvent, frozen=True):
    """From here on, the run can only be looked at."""

    name: str  # of the file


# About jobs


class InJob(RunEvent, frozen=True):
    """The run is part of a command that is run as it is."""

    title: str
    command: str
    output: str  # so far


class LaunchRefused(RunEvent, frozen=True):
    """The job has come to a launcher whose ranks cannot run on this machine."""

    verdict: Verdict | None


# About nodes that come over the network


class Listening(RunEvent, frozen=True):
    address: str
    machines: int = 0  # 0 where processes attach, whose machines nobody has counted
    timeout: float = 0.0


class NodesAwaited(RunEvent, frozen=True):
    nodes: list[int]
    lines: list[str]  # for the user to run


class QueueChanged(RunEvent, frozen=True):
    reason: str | None  # why a scheduler has yet to start the nodes


class RanksPlaced(RunEvent, frozen=True):
    """The ranks are divided evenly among the nodes, before any has started."""

    device: DeviceKind
    world_size: int
    machines: int
    shares_gpus: bool


class NodeLeft(RunEvent, frozen=True):
    """Before the ranks started, so another may take its place."""


class NodeLost(RunEvent, frozen=True):
    ending: NodeEnded


class NodeReturned(RunEvent, frozen=True):
    pass


class AllNodesEnded(RunEvent, frozen=True):
    """As their scheduler says."""

    ending: NodeEnded


# About processes that attach


class RanksExpected(RunEvent, frozen=True):
    world_size: int


class RankAdmitted(RunEvent, frozen=True):
    pid: int
    title: str


class GpuSeen(RunEvent, frozen=True):
    """The job turns out to run on CUDA."""


class GroupMapped(RunEvent, frozen=True):
    """A rank has its place in a group, whose members are known as far as they have attached."""

    group: Group
    unseen: tuple[int, ...]  # the positions at which nobody has attached
    earlier_calls: int
