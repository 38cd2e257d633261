"""Puts each step's record together, and sends the records with the rank's status."""

import functools
import resource
import sys
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from nbdist.protocol.records import Collective, Frame
from nbdist.protocol.steps import FinalWeights, Learning, ReplicaReading, Spike, StepRecord, Steps
from nbdist.rank.core.hooks import StageObjects
from nbdist.rank.core.observer import Observer
from nbdist.rank.introspect.cuda import capturing
from nbdist.rank.introspect.frames import describe, main_frame, outwards, user_frame
from nbdist.rank.introspect.tensors import operators_are_watched, plain, unobserved
from nbdist.rank.introspect.zero import is_deepspeed_optimizer
from nbdist.rank.silent.async_reader import AsyncReader
from nbdist.rank.silent.batches import line_around_wrapper
from nbdist.rank.silent.wrappers import ddp_wrappers
from nbdist.rank.steps.held import Held, learning_rate
from nbdist.rank.steps.inputs import StepInputs, index_fingerprint
from nbdist.rank.steps.learning import LearningWatch
from nbdist.rank.steps.norms import GradientNorms, deepspeeds_norm
from nbdist.rank.steps.phases import Phases
from nbdist.rank.steps.replicas import ReplicaWatch
from nbdist.rank.steps.timing import Marks

KEPT_BATCHES = 256
MOST_SAMPLES = 4096  # that a spike names
MOST_BYPASSES = 64  # whose line is looked up
MOST_UNSENT = 20_000
SUMMARY_EVERY = 256  # steps, and at each power of two before that
WAIT_WHEN_STOPPING = 0.5  # seconds; the GPU may stand behind a collective for good


@dataclass(slots=True)
class _Draft:
    """A step's record while its numbers are on their way from the GPU."""

    step: int = 0
    backwards: int = 0
    loss: float | None = None
    grad_norm: float | None = None
    lr: float | None = None
    peak_bytes: int | None = None
    inputs: StepInputs = field(default_factory=StepInputs)
    batches: tuple[Sequence[int] | None, ...] = ()
    marks: Marks | None = None
    replica: ReplicaReading | None = None
    arrived: bool = False

    def add_loss(self, values: list[Any]) -> None:
        if isinstance(values[0], float):
            self.loss = (self.loss or 0.0) + values[0]

    def set_norm(self, values: list[Any]) -> None:
        if values[0] is not None:
            self.grad_norm = float(values[0])

    def set_replica(self, reading: ReplicaReading) -> None:
        self.replica = reading

    def set_arrived(self, _: list[Any]) -> None:
        self.arrived = True

    def samples(self) -> tuple[int, ...] | None:
        known = [batch for batch in self.batches if batch is not None]
        if not known or len(known) < len(self.batches):
            return None
        return tuple(int(row) for batch in known for row in batch)[:MOST_SAMPLES]


class StepRecorder(Observer):
    def install(self) -> None:
        runtime = self.runtime
        self._readings = AsyncReader()
        self._phases, self._norms = Phases(runtime), GradientNorms(runtime, self._readings)
        self._learning = LearningWatch(runtime, self._readings)
        self._replicas = ReplicaWatch(runtime, self._readings)
        self._losses = runtime.losses.recent
        self._draft = _Draft()
        self._held: Held | None = None
        self._batches: deque[Sequence[int] | None] = deque(maxlen=KEPT_BATCHES)
        self._drawn = 0  # since the last step
        self._waiting: deque[_Draft] = deque()
        self._resumed_at = self._summarised_at = self._bypasses = self._backwards_before_step = 0
        self._marked: dict[str, int] = {}
        # The agent's thread takes these.
        self._unsent: deque[_Draft] = deque(maxlen=MOST_UNSENT)
        self._lines: deque[Frame] = deque(maxlen=KEPT_BATCHES)
        self._marks: deque[tuple[int, str]] = deque(maxlen=KEPT_BATCHES)
        self._summaries: deque[Learning] = deque(maxlen=1)
        self._final: deque[FinalWeights] = deque(maxlen=1)

    # Until the backward

    def stage_ended(self, stage: str, objects: StageObjects) -> None:
        if stage == "distribute":
            self.runtime.module_calls.follow(objects.model, self._model_called)
            for ddp in ddp_wrappers(self.runtime):
                self.runtime.module_calls.follow(ddp.module, self._inner_model_called)

    def before_forward(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._phases.begin(next(module.parameters()).device)
        self.runtime.module_calls.follow(module, self._model_called)
        if not self._phases.in_forward:
            self._forward_begins(args, kwargs)

    def _model_called(self, module: Any, call: FrameType) -> None:
        if self._phases.in_forward or self.runtime.stages.in_backward:
            return
        if not (sys.modules["torch"].is_grad_enabled() or module.training):
            self._mark("eval")
        given = call.f_locals
        self._forward_begins(given.get("args", ()), given.get("kwargs", {}))

    def _forward_begins(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._phases.forward_begins()
        if self._phases.in_forward:
            self._draft.inputs.add(args, kwargs, self._readings)

    def before_save(self, whole: bool) -> None:
        self._mark("save")

    def _mark(self, what: str) -> None:
        step = self.runtime.stages.step
        if step and self._marked.get(what) != step:
            self._marked[what] = step
            self._marks.append((step, what))

    def _inner_model_called(self, module: Any, call: FrameType) -> None:
        """Its wrapper's call would have begun the forward already."""
        if self._phases.in_forward or self.runtime.stages.in_backward:
            return
        self._model_called(module, call)
        if self._phases.in_forward and self._bypasses < MOST_BYPASSES:
            self._bypasses += 1
            self._replicas.note("bypass", line_around_wrapper([module], call))

    def batch_drawn(self, rows: Sequence[int] | None) -> None:
        self._batches.append(rows)
        self._drawn += 1
        self._phases.batch_drawn()
        self._learning.discards.batch_drawn()

    def before_backward(self, tensors: Any) -> None:
        if capturing():
            return
        draft, loss = self._draft, self.runtime.losses.of(tensors)
        draft.backwards += 1
        self._replicas.averaged = False
        self._norms.backward_begins()
        if loss is not None:
            if not self.runtime.stages.step:
                self._phases.begin(loss.device)
            if type(loss) is sys.modules["torch"].Tensor and loss.is_cpu and self._may_read():
                draft.add_loss([loss.item()])
            else:
                with unobserved():
                    self._readings.take([plain(loss)], draft.add_loss)
        self._phases.backward_begins()
        if self._waiting:
            self._finish_drafts()

    def _may_read(self) -> bool:
        return not (self._readings.behind or operators_are_watched())

    def before_collective(self, call: Collective, tensors: list[Any]) -> None:
        self._phases.collective_begins(call)
        if self._draft.backwards:
            self._replicas.see(call, tensors)

    def collective_enqueued(self) -> None:
        self._phases.collective_enqueued()

    def after_backward(self) -> None:
        self._phases.backward_ended()
        self._learning.discards.backward_ended()

    # The step

    def before_step(self, optimizer: Any) -> None:
        self._held = None
        if capturing():
            return
        if not self.runtime.stages.step:
            self._resumed_at = _trainers_step(sys._getframe(1))
        draft = self._draft
        self._held = self._learning.held_by(optimizer)
        draft.lr = learning_rate(optimizer)
        self._replicas.clipped = self._norms.clipped
        if line := self._learning.discards.cleared_at:
            self._replicas.note("cleared", line)
        self._learning.discards.step_begins()
        self._backwards_before_step = draft.backwards
        if draft.backwards:
            self._norms.read(optimizer, self._held, draft.set_norm)
        self._learning.before_step(draft.lr, self._has_gradients())

    def _has_gradients(self) -> bool:
        """One backward may serve several optimizers. A closure's comes during the step."""
        assert self._held is not None
        first = self._held.trainable[:1]
        return bool(
            self._draft.backwards or (first and getattr(first[0](), "grad", None) is not None)
        )

    def after_step(self, optimizer: Any) -> None:
        draft, self._draft = self._draft, _Draft()
        draft.step = self.runtime.stages.step
        count = max(1, min(self._drawn, draft.backwards, len(self._batches)))
        if self._batches:
            draft.batches = tuple(self._batches[index] for index in range(-count, 0))
        self._drawn = 0
        draft.marks = self._phases.step_ended()
        if self._held is None or capturing():
            return
        draft.peak_bytes = self._peak_bytes()
        if draft.backwards > self._backwards_before_step:  # in a closure, as under Lightning
            draft.grad_norm, self._replicas.clipped = None, self._norms.clipped
            self._norms.read(optimizer, self._held, draft.set_norm)
        if is_deepspeed_optimizer(optimizer):
            with unobserved():
                self._readings.take([deepspeeds_norm(optimizer)], draft.set_norm)
        self._learning.after_step()
        self._replicas.read(self._held, optimizer, draft.set_replica)
        self._readings.take([], draft.set_arrived)
        self._waiting.append(draft)
        self._finish_drafts()
        if draft.step % SUMMARY_EVERY == 0 or draft.step & (draft.step - 1) == 0:
            self._summarise()

    def _peak_bytes(self) -> int | None:
        peak = self.runtime.device.latest.peak
        if peak is None and self.runtime.plan.device == "cpu":
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        return peak

    def _finish_drafts(self) -> None:
        self._readings.poll()
        while self._waiting and self._waiting[0].arrived:
            marks = self._waiting[0].marks
            if marks is not None and not marks.reached():
                return
            self._unsent.append(self._waiting.popleft())

    def _record(self, draft: _Draft) -> StepRecord:
        """On the agent's thread, and for many steps at once, which costs far less than each."""
        spike, samples, inputs = None, draft.samples(), draft.inputs
        if draft.loss is not None and self._losses.add(draft.loss):
            spike = Spike(self._losses.usual, samples)
        times = None if draft.marks is None else draft.marks.times()
        numbers = (draft.loss, draft.grad_norm, draft.lr, draft.peak_bytes, inputs.size)
        count = len(samples) if samples else inputs.rows
        data = (count, inputs.fingerprint, index_fingerprint(samples))
        return StepRecord(draft.step, draft.backwards, *numbers, times, spike, draft.replica, *data)

    def _summarise(self) -> None:
        self._summarised_at = self.runtime.stages.step
        self._summaries.append(self._learning.summary())

    # Stopping and reporting

    def stopping(self) -> None:
        self._phases.pause()
        self._catch_up()
        if self.runtime.stages.step != self._summarised_at:
            self._summarise()

    def resumed(self) -> None:
        self._phases.resume()

    def finished(self) -> None:
        self._catch_up()
        self._replicas.read_all(self._final.append)
        self._readings.drain()
        if self.runtime.stages.step:
            self._summarise()
        self.runtime.status.flush()

    def _catch_up(self) -> None:
        give_up = time.monotonic() + WAIT_WHEN_STOPPING
        while self._waiting and time.monotonic() < give_up and not capturing():
            self._finish_drafts()
            if self._waiting:
                time.sleep(0.001)

    def beating(self) -> None:
        if self._phases.waiting or not self.runtime.stages.step:
            return
        if line := describe(user_frame(main_frame())):
            self._lines.append(line)

    def reporting(self) -> None:
        if self._unsent or self._marks or self._summaries or self._final:
            records = tuple(map(self._record, _taken(self._unsent)))
            lines, marks = _taken(self._lines), _taken(self._marks)
            learning = next(iter(_taken(self._summaries)), None)
            final = next(iter(_taken(self._final)), None)
            self.runtime.link.send(Steps(records, lines, marks, learning, final, self._resumed_at))


def _taken(items: deque[Any]) -> tuple[Any, ...]:
    return tuple(items.popleft() for _ in range(len(items)))


def _trainers_step(frame: FrameType) -> int:
    """The steps that a trainer on the stack has counted before this run's first."""
    for caller in outwards(frame):
        if caller.f_code.co_varnames[:1] != ("self",):
            continue
        owner = caller.f_locals.get("self")
        for path in (("state", "global_step"), ("trainer", "global_step"), ("global_steps",)):
            try:
                count = functools.reduce(getattr, path, owner)
            except Exception:  # any object's property may raise anything
                continue
            if type(count) is int and count > 0:
                return count
    return 0
