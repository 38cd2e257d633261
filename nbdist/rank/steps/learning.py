"""Collects what shows whether the steps train what they should."""

import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from nbdist.protocol.records import Frame
from nbdist.protocol.steps import Learning, Schedule
from nbdist.rank.core.runtime import Runtime
from nbdist.rank.introspect.frames import users_line
from nbdist.rank.introspect.tensors import unobserved
from nbdist.rank.introspect.zero import is_deepspeed_optimizer
from nbdist.rank.silent.async_reader import AsyncReader
from nbdist.rank.steps.discards import DiscardWatch
from nbdist.rank.steps.gradients import GradientWatch
from nbdist.rank.steps.held import Held, parameter_names
from nbdist.rank.steps.left_out import LeftOutWatch
from nbdist.rank.steps.rounding import RoundingWatch

FEATURE = "Naming the learning rate's scheduler"


@dataclass
class _Watched:
    held: Held
    gradients: GradientWatch | None
    rounding: RoundingWatch


class LearningWatch:
    def __init__(self, runtime: Runtime, readings: AsyncReader) -> None:
        self.discards = DiscardWatch(runtime, self._helds)
        self._runtime, self._readings = runtime, readings
        self._watched: weakref.WeakKeyDictionary[Any, _Watched] = weakref.WeakKeyDictionary()
        self._latest: _Watched | None = None  # it outlives a function that made the optimizer
        self._left_out: LeftOutWatch | None = None
        self._scheduler: tuple[weakref.ref[Any], Frame | None, int] | None = None
        self._schedule: Schedule | None = None
        runtime.patch("torch.optim.lr_scheduler", "LRScheduler.__init__", self._made, FEATURE)

    def _made(self, call: Callable[..., Any], /, scheduler: Any, *args: Any, **kw: Any) -> Any:
        if self._runtime.in_script:
            self._scheduler = weakref.ref(scheduler), users_line(), self._runtime.stages.step
        return call(scheduler, *args, **kw)

    def _helds(self) -> Iterator[Held]:
        return (watched.held for watched in self._watched.values())

    def held_by(self, optimizer: Any) -> Held:
        watched = self._watched.get(optimizer)
        if watched is None or watched.held.is_outdated(optimizer):
            held, gradients = Held(optimizer), None
            if not is_deepspeed_optimizer(optimizer):
                gradients = GradientWatch(held, self._readings)
                self._left_out = LeftOutWatch(self._runtime, held)
            watched = _Watched(held, gradients, RoundingWatch(held, optimizer, self._readings))
            self._watched[optimizer] = watched
        self._latest = watched
        return watched.held

    def before_step(self, rate: float | None, has_gradients: bool) -> None:
        """After `held_by`. A closure makes its gradients during the step."""
        watched = self._latest
        if watched is None or not has_gradients:
            return
        if watched.gradients is not None and watched.gradients.done:
            watched.gradients.look_again_if_one_is_missing()
        elif watched.gradients is not None:
            with unobserved():
                watched.gradients.look(has_rate=rate != 0)
        if self._left_out is not None:
            self._left_out.before_step()
        if rate and watched.rounding.is_due(rate):
            with unobserved():
                watched.rounding.before_step(rate)

    def after_step(self) -> None:
        self.discards.step_ended()
        if self._latest is not None and self._latest.rounding.is_reading:
            with unobserved():
                self._latest.rounding.after_step()

    def summary(self) -> Learning:
        watched = [*self._watched.values(), *filter(None, [self._latest])]
        unfinished = [w.gradients for w in watched if w.gradients and not w.gradients.done]
        names = functools.partial(parameter_names, self._runtime)
        without = filter(None, (gradients.summary(names) for gradients in unfinished))
        rounding = filter(None, (w.rounding.found for w in watched))
        return Learning(
            self._runtime.stages.step,
            max(without, key=lambda found: (found.adapter, found.share), default=None),
            self.discards.summary(),
            max(rounding, key=lambda found: found.sampled, default=None),
            self._read_schedule(),
            reads_gradients=any(w.gradients is not None for w in watched),
            left_out=None if self._left_out is None else self._left_out.found,
        )

    def _read_schedule(self) -> Schedule | None:
        if self._scheduler is not None and (scheduler := self._scheduler[0]()) is not None:
            _, made_at, steps_before = self._scheduler
            calls = getattr(scheduler, "last_epoch", 0)
            steps = self._runtime.stages.step - steps_before
            prepared = "accelerate.scheduler" in sys.modules
            self._schedule = Schedule(
                type(scheduler).__name__, made_at, int(calls), steps, prepared
            )
        return self._schedule
