"""What ranks and nodes report. Events flow towards the kernel."""

from typing import Any, Literal

import msgspec

from nbdist.protocol.breakpoints import Hit
from nbdist.protocol.records import Collective, Drawn, Error, Frame, Gpu, Group, RankMemory, Stack

STEADY_AFTER = 20  # optimizer steps; from then on, a run that moves is looked at less often
SILENT_AFTER = 2.5  # seconds without a heartbeat, after which a node answers for its rank

Wrapper = Literal["ddp", "fsdp", "deepspeed", "other"]
# A "line" pause ends a step by one statement. A "peer" pause is for another rank's breakpoint.
PauseReason = Literal[
    "start", "stage", "step", "interrupt", "breakpoint", "peer", "line", "broken off"
]


class Event(msgspec.Struct, frozen=True, tag=True, tag_field="_"):
    pass


class Note(Event, frozen=True):
    """Evidence that `RunState` keeps as it comes, for the rules that know its type."""


# From a rank


class Ready(Event, frozen=True):
    """The rank is about to run the script's first line."""

    pid: int
    warm: bool


class RankStatus(Event, frozen=True):
    """Where a running rank is. Sent a few times a second, and only when something changed."""

    where: Frame | None
    step: int  # optimizer steps so far
    memory: RankMemory
    collectives: tuple[Collective, ...] = ()  # those issued since the last report
    blocked: bool = False  # standing still in a call that may be waiting for peers
    unfinished: Collective | None = None  # if blocked: the NCCL call that its GPU has got to
    nccl_error: bool = False  # NCCL has reported that this call's connection is broken
    drawn: Drawn = (0, 0)


class GroupJoined(Event, frozen=True):
    group: Group


class GroupNamed(Event, frozen=True):
    group: str
    dimension: str


class TimeoutChanged(Event, frozen=True):
    group: str
    seconds: float


class GroupsDestroyed(Event, frozen=True):
    """The rank has called destroy_process_group, which on NCCL may wait for its peers."""

    groups: tuple[str, ...]
    where: Frame | None


class StageBegan(Event, frozen=True):
    stage: str


class StageAbandoned(Event, frozen=True):
    """The call raised, or turned out not to be a stage."""

    stage: str


class StageEnded(Event, frozen=True):
    stage: str
    seconds: float
    memory_change: int | None  # tensor bytes on CUDA, resident bytes on CPU
    facts: dict[str, str]  # for people to read
    where: Frame | None = None
    # The facts that a run on one rank should share, by the same names. Numbers vary with the batch.
    comparable: dict[str, str | float] = {}
    wrapper: Wrapper | None = None


class StageAmended(Event, frozen=True):
    """The last stage's statement went on after its call, as in `from_pretrained(...).to(gpu)`."""

    ended: StageEnded


class Paused(Event, frozen=True):
    reason: PauseReason
    where: Frame | None
    hit: Hit | None = None  # None also for the script's own `breakpoint()`
    origin: Frame | None = None  # where a step by one statement began


class Holding(Event, frozen=True):
    """The rank waits until its events are judged, and the other ranks have heard of its hit."""

    hit: Hit | None


class Resumed(Event, frozen=True):
    pass


class Finished(Event, frozen=True):
    """The script ended well. The rank stays alive for questions."""

    where: Frame | None = None  # the call of sys.exit, if that is how it ended


class Failed(Event, frozen=True):
    """The script raised, or called sys.exit with an error. The rank stays in that frame."""

    error: Error
    position: str  # see stages.position


class ThreadFailed(Note, frozen=True):
    thread: str
    error: Error
    position: str


class Unwinding(Note, frozen=True):
    """The rank issued a collective from an `except` or `finally` block."""

    error: Error
    position: str
    call: Collective


class CellBegan(Event, frozen=True):
    """A cell began: until its answer, the rank's output belongs to it."""

    request: int


class Displayed(Event, frozen=True):
    request: int
    bundle: dict[str, Any]  # by MIME type


class Caveat(Event, frozen=True):
    """Why an answer may not be what it seems."""

    request: int
    text: str


class Answered(Event, frozen=True):
    request: int
    value: Any = None
    error: Error | None = None


class CallAborted(Note, frozen=True):
    """The rank is being freed from an NCCL call, so what is queued behind it will run."""

    call: Collective
    no_backup: str | None  # why the weights could not be copied first


class WeightsRestored(Note, frozen=True):
    """From the copy that was made before the abort."""


class Recovered(Event, frozen=True):
    """The rank's groups were rebuilt, and its count of collectives starts again."""


class Imported(Event, frozen=True):
    """The libraries that a warm start should preload, in order. The node keeps this event."""

    modules: tuple[str, ...]
    roots: tuple[str, ...]  # the packages that the user's code imported before its first stage
    idle: bool  # the rank has stopped, so preloading now takes no time from it


class SecretsSeen(Event, frozen=True):
    """Values to mask from now on. The session keeps this event to itself."""

    values: tuple[str, ...]


class KeptOpen(Event, frozen=True):
    """Files that are open for writing, yet no checkpoint under way. The node keeps this event."""

    paths: tuple[str, ...]


class WarmRefused(Event, frozen=True):
    """A warm start could differ from a cold one, so the run must start again, cold."""

    reason: str


class Notice(Event, frozen=True):
    """Something to tell the user once, from a rank, a node or the kernel."""

    text: str
    repeated: bool = False  # it is told each time
    while_live: bool = False  # it is no longer true once the run is stopped


# From a node, about a rank


class Spawned(Event, frozen=True):
    pid: int
    log: str  # the file with the rank's whole output


class Output(Event, frozen=True):
    text: str
    stream: Literal["stdout", "stderr"] = "stdout"


class Silent(Event, frozen=True):
    """Native code has held the rank's GIL for a while, so it sends and answers nothing."""

    collectives: tuple[Collective, ...]  # the last ones, which no report may have carried


class Exited(Event, frozen=True):
    code: int  # negative for a signal
    stacks: tuple[Stack, ...] = ()  # as faulthandler dumped them, the faulting thread first
    collectives: tuple[Collective, ...] = ()  # the last ones, which no report may have carried
    oom_kill: str | None = None  # the evidence, if the kernel's OOM killer did it


# From a node, about itself


class Joined(Event, frozen=True):
    host: str
    pid: int
    version: str


class LaunchFailed(Event, frozen=True):
    """The node could not start its ranks."""

    cause: str
    message: str


class Sampled(Event, frozen=True):
    host_total: int
    host_available: int
    resident: dict[int, int]  # by rank
    gpus: tuple[Gpu, ...] = ()
    no_gpus: str | None = None  # why NVML shows none
    suspended: tuple[int, ...] = ()  # ranks that SIGSTOP or a native debugger holds


class ReadyToEnd(Event, frozen=True):
    """The node's ranks can now be killed without loss."""


class Cleared(Event, frozen=True):
    """The run's ranks and their children are gone, and their GPU memory is free."""

    sample: Sampled | None = None  # from after that, if they had any
