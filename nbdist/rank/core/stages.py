"""The stages that a rank has begun and completed."""

import contextlib
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType

from nbdist.protocol import events as ev
from nbdist.protocol.records import Frame
from nbdist.protocol.stages import position
from nbdist.protocol.user_code import is_users
from nbdist.protocol.zero import SkippedStep
from nbdist.rank.core.context import Context
from nbdist.rank.core.dynamo import uncompiled
from nbdist.rank.core.hooks import StageObjects
from nbdist.rank.core.pausing import PauseController
from nbdist.rank.core.stage_facts import facts_of, wrapper_of
from nbdist.rank.introspect.cuda import cuda_is_started
from nbdist.rank.introspect.device import resident_bytes
from nbdist.rank.introspect.frames import (
    cause_of,
    outwards,
    user_frames,
    users_line,
)
from nbdist.rank.introspect.paused_frame import forget_snapshots
from nbdist.rank.introspect.syntax import statement_lines

# How long to wait for the GPU at a stage's end, so that its time and its errors belong to it.
SETTLE_WHEN_PAUSING = 10.0
SETTLE_WHEN_PASSING = 1.0

_RAISED_IN = "_nbdist_stage"


@dataclass
class _Open:
    name: str
    began: float
    memory: int | None
    open_ended: bool  # no single call spans it, so the next stage's beginning may end it


class Stages:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.pauses = PauseController(context, self)
        self._open: list[_Open] = []
        self._enclosed = 0
        self._last: tuple[_Open, ev.StageEnded] | None = None
        self._callers: list[tuple[str, int]] = []  # the user's lines that led to the last stage
        self._statement_goes_on = False  # the last stage's, and a pause is due at its end
        self._last_step_at: float | None = None
        self.completed: list[str] = []
        self.objects = StageObjects()
        self.step = 0
        self.step_seconds = 0.0
        self.skipped: SkippedStep | None = None  # the latest step, if it changed no weight
        self.in_backward = False  # not thread-local: on CUDA, backward runs on autograd's threads

    def is_open(self, *names: str) -> bool:
        return any(stage.name in names for stage in self._open)

    def position(self, error: BaseException | None = None) -> str:
        """Where the rank is, or was when it raised `error`."""
        if error is not None:
            error = _first_with_stage(error)
        current = None
        if self._open:
            current = self._open[-1].name
        return position(self.completed, getattr(error, _RAISED_IN, current))

    def begin(self, name: str, *, open_ended: bool = False) -> None:
        if self._open and self._open[-1].open_ended:
            self.end()
        self.pauses.checkpoint()  # a pause that was waiting for its statement to end
        self._drop_tensors()
        self._open.append(_Open(name, self._now(), self._memory(), open_ended))
        self._context.emit(ev.StageBegan(name))
        self._context.notify("stage_began", name)

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Give the open stage up if the block raises."""
        name = self._open[-1].name
        try:
            yield
        except BaseException as error:
            if not hasattr(error, _RAISED_IN):
                with contextlib.suppress(AttributeError, TypeError):  # a frozen exception
                    setattr(error, _RAISED_IN, name)
            self.abandon(name)
            raise

    def abandon(self, name: str) -> None:
        while self.is_open(name):
            self._context.emit(ev.StageAbandoned(self._open.pop().name))

    @uncompiled
    def end(self) -> None:
        """Report the open stage as completed. The caller then says where to pause."""
        context, stage = self._context, self._open[-1]
        pausing = self.pauses.reason(stage.name)
        with self.guard():
            context.device.note()
            settled = context.device.settle(SETTLE_WHEN_PAUSING if pausing else SETTLE_WHEN_PASSING)
        self.objects.name = stage.name
        ended = self._measure(stage, users_line(), settled=settled)
        context.notify("stage_ended", stage.name, self.objects)
        self._open.pop()
        self.completed.append(stage.name)
        self._last, self._statement_goes_on = (stage, ended), False
        self._callers = [(f.f_code.co_filename, f.f_lineno) for f in user_frames(sys._getframe())]
        context.emit(ended)
        if not pausing:
            self._drop_tensors()

    def _measure(self, stage: _Open, where: Frame | None, *, settled: bool) -> ev.StageEnded:
        seconds, memory = self._now() - stage.began, self._memory()
        if memory is None or stage.memory is None:
            change = None
        else:
            change = memory - stage.memory
        facts = facts_of(self.objects, read_tensors=settled)
        texts = {name: fact.text for name, fact in facts.items()}
        comparable = {name: f.comparable for name, f in facts.items() if f.comparable is not None}
        wrapper = wrapper_of(self.objects)
        return ev.StageEnded(stage.name, seconds, change, texts, where, comparable, wrapper)

    def before_pause(self) -> None:
        """A stage's facts are those at its pause, which comes after the rest of its statement."""
        if self._statement_goes_on:
            self._statement_goes_on = False
            self._amend()

    def model_converted(self) -> None:
        """`from_pretrained(...).to(device)` is one stage, also in a run that does not pause."""
        here = users_line()
        if here is not None and any(
            file == here.file and here.line in statement_lines(file, line)
            for file, line in self._callers
        ):
            self._amend()

    @uncompiled
    def _amend(self) -> None:
        if self._last is None or self._open:
            return
        stage, ended = self._last
        try:
            settled = self._context.device.settle(SETTLE_WHEN_PASSING)
        except RuntimeError:  # a sticky CUDA error, which the script will meet by itself
            return
        self._context.device.note()
        self._context.notify("stage_amended", stage.name)
        self._context.emit(ev.StageAmended(self._measure(stage, ended.where, settled=settled)))

    @contextlib.contextmanager
    def running(self, name: str) -> Iterator[None]:
        self.begin(name)
        with self.guard():
            yield
        while self._open[-1].name != name:  # an open-ended stage inside this one
            self.end()
        self.end()

    @contextlib.contextmanager
    def enclosing(self) -> Iterator[None]:
        """Hold pauses back until a library call such as `Accelerator.prepare` has returned."""
        self._enclosed += 1
        try:
            yield
        finally:
            self._enclosed -= 1

    def pause_with_result(self) -> None:
        """Pause, if that is due, where the user can see what the hooked call returned."""
        if self._enclosed or not self.pauses.reason():
            return
        caller = _direct_caller(sys._getframe())
        if caller is None:
            self.pauses.checkpoint()
        else:
            self._statement_goes_on = True
            self.pauses.pause_after_statement(caller)

    def pauses_after_step(self) -> bool:
        """For `after_step`, in which the first step's stage has not ended yet."""
        return bool(self.pauses.reason("optimizer_step" if self.step == 1 else None))

    def count_step(self) -> None:
        now = time.monotonic()
        self.step += 1
        self.step_seconds = now - (self._last_step_at or now)
        self._last_step_at = now
        self._context.device.refresh()
        self._drop_tensors()

    def _now(self) -> float:
        """A clock that stops while the script is paused."""
        return time.monotonic() - self.pauses.seconds

    def _drop_tensors(self) -> None:
        self.objects.inputs = self.objects.output = None
        forget_snapshots()

    def _memory(self) -> int | None:
        allocated = self._context.memory().allocated
        if allocated is not None:
            return allocated
        on_gpu = self._context.plan.device == "cuda" or cuda_is_started()
        return 0 if on_gpu else resident_bytes()


def _first_with_stage(error: BaseException | None) -> BaseException | None:
    for _ in range(10):
        if error is None or hasattr(error, _RAISED_IN):
            break
        error = cause_of(error)
    return error


def _direct_caller(frame: FrameType) -> FrameType | None:
    """The user's frame, if only decorators and forwarding methods lie between it and the hook."""
    for caller in outwards(frame):
        if is_users(caller.f_code.co_filename):
            return caller
        if caller.f_code.co_name not in _FORWARDING:
            break
    return None


_FORWARDING = frozenset(
    {"from_pretrained", "from_config", "generate", "wrapper", "decorate_context"}
    | {"__call__", "_wrapped_call_impl"}
)
