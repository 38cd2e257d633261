"""All that is known of one rank."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from nbdist.protocol import events as ev
from nbdist.protocol.records import (
    QUEUE_DEPTH,
    Collective,
    Drawn,
    Frame,
    RankMemory,
    Stack,
    innermost_user_frame,
)
from nbdist.protocol.run_events import FramesRead
from nbdist.protocol.stages import position
from nbdist.state.output import OutputTail

# A rank is absent while a job that is only attached to has a place for it, and it has not come.
Phase = Literal["absent", "starting", "running", "paused", "finished", "failed", "dead", "stopped"]
Lane = tuple[str, str, int | None, int]
SomeNote = TypeVar("SomeNote", bound=ev.Note)

KEPT_NOTES = 500
KEPT_RESTS = 64


def lane(call: Collective) -> Lane:
    """What `call.seq` counts: a group's collectives, or the messages to or from one peer."""
    if call.is_message:
        return (call.group, call.op, call.peer, call.tag)
    return (call.group, "", None, 0)


@dataclass
class RankState:
    """Times are the kernel's, in seconds since the launch: no other clock is trusted."""

    rank: int
    node: int = 0
    pid: int | None = None
    log: str | None = None
    warm: bool = False
    phase: Phase = "starting"
    phase_since: float = 0.0
    where: Frame | None = None  # the innermost frame of the user's code
    step: int = 0
    drawn: Drawn = (0, 0)
    stages: list[ev.StageEnded] = field(default_factory=list)
    open_stages: list[tuple[str, float]] = field(default_factory=list)  # with when each began
    pause: ev.Paused | None = None
    failure: ev.Failed | None = None
    exit: ev.Exited | None = None
    cell: int | None = None  # the request that it is running
    memory: RankMemory = field(default_factory=RankMemory)
    resident: int | None = None  # host bytes, as its node last read them
    seen_suspended: bool = False  # when its node last looked
    collectives: deque[Collective] = field(default_factory=lambda: deque(maxlen=QUEUE_DEPTH))
    issued: dict[Lane, int] = field(default_factory=dict)  # by lane
    last_call_at: float = 0.0
    rests: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=KEPT_RESTS))
    resting_since: float | None = None  # while it is not busy
    blocked_since: float | None = None
    unfinished: Collective | None = None  # while it is blocked: the call that its GPU has got to
    last_waited_in: Collective | None = None  # the same, but kept when the wait or the rank ends
    nccl_error: bool = False
    silent: bool = False  # native code holds its GIL
    destroyed: dict[str, Frame | None] = field(default_factory=dict)  # groups, with the line
    notes: deque[ev.Note] = field(default_factory=lambda: deque(maxlen=KEPT_NOTES))
    output: OutputTail = field(default_factory=OutputTail)
    frames_read: FramesRead | None = None  # for a recording

    @property
    def alive(self) -> bool:
        return self.exit is None and self.phase not in ("absent", "dead", "stopped")

    @property
    def suspended(self) -> bool:
        """By the system, so its last status says nothing about the present."""
        return self.alive and self.seen_suspended

    @property
    def busy(self) -> bool:
        """Whether it may still do something without being told to."""
        return self.alive and (self.phase in ("starting", "running") or self.cell is not None)

    @property
    def last_stacks(self) -> tuple[Stack, ...]:
        """For a rank that cannot be asked."""
        if self.exit is not None and self.exit.stacks:
            return self.exit.stacks
        return self.frames_read.stacks if self.frames_read else ()

    @property
    def completed(self) -> list[str]:
        return [ended.stage for ended in self.stages]

    @property
    def current_stage(self) -> str | None:
        if not self.open_stages:
            return None
        return self.open_stages[-1][0]

    @property
    def position(self) -> str:
        if self.failure is not None:
            return self.failure.position
        return position(self.completed, self.current_stage)

    def noted(self, kind: type[SomeNote]) -> list[SomeNote]:
        return [note for note in self.notes if isinstance(note, kind)]

    def is_new(self, call: Collective) -> bool:
        """A dead rank's last calls repeat some that its status reports carried."""
        return call.seq > self.issued.get(lane(call), 0)

    def seconds_at_rest(self, since: float, now: float) -> float:
        rests = list(self.rests)
        if self.resting_since is not None:
            rests.append((self.resting_since, now))
        return sum(end - max(start, since) for start, end in rests if end > since)

    def _time_rest(self, now: float) -> None:
        if not self.busy and self.resting_since is None:
            self.resting_since = now
        elif self.busy and self.resting_since is not None:
            self.rests.append((self.resting_since, now))
            self.resting_since = None

    def enter(self, phase: Phase, now: float) -> None:
        self.phase, self.phase_since = phase, now
        self.pause = None
        self._unblock()
        self._time_rest(now)

    def _unblock(self) -> None:
        self.blocked_since = self.unfinished = None
        self.nccl_error = self.silent = False

    def apply(self, event: ev.Event, now: float) -> None:
        match event:
            case ev.RankStatus():
                self._take_status(event, now)
            case ev.Silent():
                self._fell_silent(event, now)
            case ev.GroupsDestroyed():
                self.destroyed |= dict.fromkeys(event.groups, event.where)
            case ev.Output():
                self.output.write(event.text)
            case ev.Spawned():
                self.pid, self.log = event.pid, event.log
            case ev.Ready():
                self.pid, self.warm = event.pid, event.warm
            case ev.StageBegan():
                self.open_stages.append((event.stage, now))
            case ev.StageAbandoned():
                del self.open_stages[-1:]
            case ev.StageEnded():
                del self.open_stages[-1:]
                self.stages.append(event)
            case ev.StageAmended():
                self.stages[-1:] = [event.ended]
            case ev.Paused():
                self.enter("paused", now)
                self.pause, self.where = event, event.where
            case ev.Resumed():
                self.enter("running", now)
                self.failure = None  # an attached job may deal with its error
            case ev.Finished():
                self.enter("finished", now)
                self.where = event.where
            case ev.Failed():
                self.enter("failed", now)
                self.failure, self.where = event, innermost_user_frame(event.error.frames)
            case ev.Exited():
                self._exited(event, now)
            case ev.CellBegan():
                self.cell = event.request
                self._time_rest(now)
            case ev.Answered() if event.request == self.cell:
                self.cell = None
                self._time_rest(now)
                if self.phase != "running":
                    self._unblock()
            case ev.Recovered():
                self.collectives.clear()
                self.issued.clear()
                self._unblock()
            case ev.Note():
                self.notes.append(event)

    def _take_status(self, status: ev.RankStatus, now: float) -> None:
        self.step, self.memory, self.drawn = status.step, status.memory, status.drawn
        if self.phase == "running":
            self.where = status.where
        self._issue(status.collectives, now)
        moved = bool(status.collectives) or status.unfinished != self.unfinished
        self.unfinished, self.nccl_error, self.silent = status.unfinished, status.nccl_error, False
        self.last_waited_in = status.unfinished or self.last_waited_in
        if not status.blocked:
            self.blocked_since = None
        elif self.blocked_since is None or moved:
            self.blocked_since = now

    def _fell_silent(self, event: ev.Silent, now: float) -> None:
        """No call of gloo's waits with the GIL held, but a wait for the GPU may."""
        last = event.collectives[-1]
        moved_on = self.is_new(last)
        self._issue(event.collectives, now)
        if moved_on:
            self._unblock()
            if self.phase == "running":
                self.where = last.where
        self.silent = self.busy
        if self.silent and last.enqueued and self.blocked_since is None:
            self.blocked_since, self.unfinished = now, last

    def _issue(self, calls: Iterable[Collective], now: float) -> None:
        for call in filter(self.is_new, calls):
            self.issued[lane(call)] = call.seq
            self.collectives.append(call)
            self.last_call_at = now

    def _exited(self, event: ev.Exited, now: float) -> None:
        self.exit, self.cell = event, None
        self._issue(event.collectives, now)
        if event.stacks:
            self.where = innermost_user_frame(event.stacks[0].frames) or self.where
        if self.phase not in ("failed", "stopped"):
            self.enter("finished" if event.code == 0 else "dead", now)
