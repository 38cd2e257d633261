"""Where and when the script's thread stops, and what it does while it is stopped."""

import queue
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn, Protocol

from nbdist.protocol import events as ev
from nbdist.protocol.breakpoints import Hit
from nbdist.protocol.commands import Goal, PauseReply
from nbdist.protocol.records import Frame
from nbdist.protocol.stages import STAGES
from nbdist.protocol.user_code import is_plumbing, is_users
from nbdist.rank.core.context import Context
from nbdist.rank.core.dynamo import uncompiled
from nbdist.rank.introspect.frames import main_frame, user_frame, user_frames
from nbdist.rank.introspect.paused_frame import PausedFrame, forget_later
from nbdist.rank.introspect.syntax import statement_lines

# Gets the main thread's attention, even in a sleep. It is ignored by default and nobody uses it.
NUDGE = signal.SIGURG

Job = Callable[[], None]


class Progress(Protocol):
    """How far the script has come."""

    completed: list[str]
    step: int
    step_seconds: float
    in_backward: bool

    def before_pause(self) -> None: ...


class PauseController:
    def __init__(self, context: Context, progress: Progress) -> None:
        self._context, self._progress = context, progress
        self.reset()

    def reset(self) -> None:
        """Also in a forked child, where a thread that it lacks may have held the lock."""
        self.cell_threads: set[int] = set()  # those that are in a cell's code
        self._lock = threading.RLock()
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self.goal, self._seen = Goal(), 0
        self.final = False  # stopped for good
        self._ordered = False  # an order to run has come
        self._due: tuple[ev.PauseReason, Hit | None] | None = None  # a pause, as soon as it can be
        self._hopeless_at: int | None = None  # the step by which the goal's stage should have come
        self._given_up: set[str] = set()  # stages
        self._interrupt_cell = False
        self._broken_off: PausedFrame | None = None
        self._traced: list[FrameType] = []
        self._outer_trace: Any = None
        self.seconds = 0.0  # of all pauses that have ended
        self.place: PausedFrame | None = None  # set while the script is stopped

    def listen(self) -> None:
        if threading.current_thread() is threading.main_thread():  # any thread may attach
            signal.signal(NUDGE, self._nudged)

    # The agent's side

    def resume(self, goal: Goal, seen: int) -> None:
        with self._lock:
            self.goal, self._seen, self._due = goal, seen, None
            self._ordered = True
            self._hopeless_at = self._progress.step + 1 if self._precedes_training(goal) else None
            if goal.line and self.place is None:  # it is in a statement, which has to end first
                self.pause_soon("line")
                self.nudge()
            if self.place is not None and not self.final and not self.reason():
                self.place = None
                self._context.emit(ev.Resumed())
                self._jobs.put(None)

    def _precedes_training(self, goal: Goal) -> bool:
        stage = STAGES.get(goal.stage or "")
        if stage is None or not stage.builds_the_run or self._context.plan.watch.sandboxed:
            return False
        return stage.name not in (*self._progress.completed, *self._given_up)

    def pause_soon(self, reason: ev.PauseReason, hit: Hit | None = None) -> None:
        """At the next checkpoint, or after a `nudge` at the user's next line."""
        with self._lock:
            if self.place is None and (hit or self._due is None):
                self._due = reason, hit

    def resume_freely(self) -> None:
        self.resume(Goal(), len(self._progress.completed))

    def request_pause(self, at_once: bool) -> PauseReply:
        progress = self._progress
        with self._lock:
            if self.place is not None:
                between_steps = self.reason() == "step"
                return PauseReply(progress.step + (not between_steps), progress.step_seconds)
            if at_once:
                self.pause_soon("interrupt")
                self.nudge()
            else:
                self._hopeless_at = None
                self.goal = Goal(any_stage=True, step=progress.step + 1)
                self._seen = len(progress.completed)
            return PauseReply(progress.step + 1, progress.step_seconds)

    def submit(self, job: Job) -> bool:
        """Run a job on the script's thread, if that is stopped."""
        with self._lock:
            if self.place is not None:
                self._jobs.put(job)
            return self.place is not None

    def break_in(self, script_too: bool) -> None:
        """Interrupt the cell, or stop the script for good as soon as its blocked call returns."""
        with self._lock:
            if self.place is not None:
                self._interrupt_cell = True
            elif script_too:
                self._broken_off = PausedFrame(user_frame(main_frame()))
            self.nudge()

    def nudge(self) -> None:
        signal.pthread_kill(threading.main_thread().ident or 0, NUDGE)

    # The script's side

    def reason(self, ending: str | None = None) -> Any:
        """Why the script should pause now, or once the stage `ending` has; else None."""
        goal, progress, due = self.goal, self._progress, self._due
        if due is not None and due[1] is not None:
            return due[0]
        new = progress.completed[self._seen :] + ([ending] if ending else [])
        if new and (goal.any_stage or goal.stage in new):
            return "stage"
        if goal.step is not None and progress.step >= goal.step:
            return "step"
        if self._stage_is_overdue():
            return "step"
        return due and due[0]

    def _stage_is_overdue(self) -> bool:
        return self._hopeless_at is not None and self._progress.step >= self._hopeless_at

    def hold_at_start(self) -> None:
        """The first order may come before the rank gets here, or after."""
        with self._lock:
            held = not self._ordered
            if held:
                self._enter(PausedFrame(None), ev.Paused("start", None))
            else:
                self._context.emit(ev.Resumed())
        if held:
            self._run_jobs()
        self._context.notify("resumed" if held else "free_to_trace")

    def checkpoint(self, frame: FrameType | None = None) -> None:
        """Pause here if the goal is met."""
        self.stop_if_broken_off()
        if reason := self.reason():
            if self._stage_is_overdue():
                self._give_stage_up()
            due = self._due
            self.pause(reason, frame or user_frame(sys._getframe()), hit=due[1] if due else None)

    def _give_stage_up(self) -> None:
        stage = self.goal.stage or ""
        if stage not in self._progress.completed:
            self._given_up.add(stage)
            text = (
                f"The script has begun to train without {stage}, so the ranks stopped. If that "
                f"comes later in it, %dist_step {stage} again runs on to there."
            )
            self._context.emit(ev.Notice(text))

    def pause(
        self,
        reason: ev.PauseReason,
        frame: FrameType | None,
        *,
        line: int | None = None,
        hit: Hit | None = None,
        origin: Frame | None = None,
    ) -> None:
        self._untrace()
        self._progress.before_pause()
        place = PausedFrame(frame, line=line)
        self.serve(place, ev.Paused(reason, place.where, hit, origin))

    def stop(self, place: PausedFrame, event: ev.Event) -> NoReturn:
        """Answer questions until the node ends this process."""
        self._untrace()
        self.final, self._progress.in_backward = True, False
        while True:
            self.serve(place, event)

    def stop_if_broken_off(self) -> None:
        if self.place is not None:  # it had just stopped by itself, and the caller may be a cell
            return
        if (place := self._broken_off) is not None and not self._on_autograds_thread():
            self._broken_off = None
            self.stop(place, ev.Paused("broken off", place.where))

    def _on_autograds_thread(self) -> bool:
        """On CUDA. It may hold DDP's lock, so the aborted call is left to raise and unwind it."""
        on_main = threading.get_ident() == threading.main_thread().ident
        return self._progress.in_backward and not on_main

    def serve(self, place: PausedFrame, event: ev.Event) -> None:
        self._context.device.note()
        with self._lock:
            if self.place is not None and not self.final:
                return  # another of the script's threads is paused already
            self._enter(place, event)
        self._run_jobs()
        self._context.notify("resumed")

    def _enter(self, place: PausedFrame, event: ev.Event) -> None:
        self.place, self._due = place, None
        self._context.notify("stopping")
        self._context.emit(event)

    @uncompiled
    def _run_jobs(self) -> None:
        began = time.monotonic()
        while (job := self._jobs.get()) is not None:
            self._interrupt_cell = False
            job()
        self.seconds += time.monotonic() - began

    def pause_after_statement(self, frame: FrameType) -> None:
        """Pause once the statement that `frame` is in is over, so that its assignment is done."""
        lines = statement_lines(frame.f_code.co_filename, frame.f_lineno)

        def trace(traced: FrameType, event: str, _: Any) -> Any:
            forget_later(traced)
            caller = traced.f_back
            if event == "exception" or (event == "line" and traced.f_lineno in lines):
                return trace
            self._untrace()
            if event == "return" and caller is not None and is_users(caller.f_code.co_filename):
                self.pause_after_statement(caller)
            else:
                self._checkpoint_traced(traced)
            return traced.f_trace  # a debugger may have set its own during the pause

        self._trace([frame], trace)

    def _nudged(self, _: int, frame: FrameType | None) -> None:
        if not self._context.connected:
            return
        if self.place is not None:
            if self._interrupt_cell and threading.get_ident() in self.cell_threads:
                self._interrupt_cell = False
                raise KeyboardInterrupt
        elif frame is not None and is_plumbing(frame.f_code.co_filename):
            threading.Timer(0.01, self.nudge).start()  # it may hold one of our locks
        elif self._broken_off is not None:
            self.stop_if_broken_off()
        elif self._due is not None:
            self._pause_in_user_code(frame)
        elif not self._traced:
            self._context.notify("free_to_trace")

    def _pause_in_user_code(self, frame: FrameType | None) -> None:
        """Library code may hold locks that a cell would need, so it gets to finish first."""
        if frame is user_frame(frame):
            self.checkpoint(frame)
            return

        def trace(traced: FrameType, event: str, _: Any) -> Any:
            forget_later(traced)
            if event != "line":
                return trace
            self._untrace()
            self._checkpoint_traced(traced)
            return traced.f_trace

        self._trace(list(user_frames(frame)), trace)

    def _checkpoint_traced(self, frame: FrameType) -> None:
        """The pause may have been called off, and our trace has displaced another."""
        if self._broken_off is None and not self.reason():
            self._context.notify("free_to_trace")
        self.checkpoint(frame)

    def _trace(self, frames: list[FrameType], trace: Any) -> None:
        self._untrace()
        self._traced, self._outer_trace = frames, sys.gettrace()
        for frame in frames:
            frame.f_trace = trace
        if frames:
            sys.settrace(lambda *_: None)

    def _untrace(self) -> None:
        if self._traced:
            sys.settrace(self._outer_trace)
        while self._traced:
            self._traced.pop().f_trace = None
