"""Finds backwards whose gradients zero_grad() clears before any optimizer has used them."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

from nbdist.protocol.records import Frame
from nbdist.protocol.steps import Discarded
from nbdist.protocol.user_code import is_users
from nbdist.rank.core.runtime import Runtime
from nbdist.rank.introspect.frames import describe, outwards, user_frames
from nbdist.rank.silent import sources
from nbdist.rank.steps.held import Held

FEATURE = "Finding gradients that are thrown away"

LOOKED_AT = 4  # parameters at each end of an optimizer's list

_PASSING_ON = ("zero_grad", "inner", "_fn")  # wrappers of optimizers, and dynamo's decorator


class DiscardWatch:
    def __init__(self, runtime: Runtime, optimizers: Callable[[], Iterable[Held]]) -> None:
        self._runtime, self._optimizers = runtime, optimizers
        self._pending = 0  # backwards since the last step or discard
        self._cleared = 0  # of those; it counts once another backward takes their place
        self._lost_in_step = self._lost = self._steps = self._first_step = 0
        self._new_batch = self._drawn = False
        self._in_step = False  # an optimizer uses each gradient of its closure
        self._where: Frame | None = None
        self._files: tuple[str, ...] = ()
        runtime.patch("torch.optim.optimizer", "Optimizer.zero_grad", self._zero_grad, FEATURE)
        modules = "torch.nn.modules.module"
        runtime.patch(modules, "Module.zero_grad", self._zero_grad, FEATURE, compiled_too=False)

    @property
    def cleared_at(self) -> Frame | None:
        """The line, if the latest backward's gradients are gone."""
        return self._where if self._cleared else None

    def batch_drawn(self) -> None:
        self._drawn = True

    def backward_ended(self) -> None:
        if self._cleared:
            self._lost_in_step += self._cleared
            self._new_batch |= self._drawn
        self._pending += 1
        self._cleared, self._drawn = 0, False

    def step_begins(self) -> None:
        self._in_step = True

    def step_ended(self) -> None:
        self._in_step = False
        if self._lost_in_step:
            self._first_step = self._first_step or self._runtime.stages.step
            self._lost += self._lost_in_step
            self._steps += 1
        self._pending = self._cleared = self._lost_in_step = 0

    def _zero_grad(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._pending or self._in_step or not self._runtime.observing:
            return call(*args, **kwargs)
        before = self._gradients()
        result = call(*args, **kwargs)
        if before and not before & self._gradients() and self._called_by_script():
            self._pending, self._cleared = 0, self._cleared + self._pending
        return result

    def _gradients(self) -> set[tuple[int, int]]:
        """Of every optimizer, since a backward for one may also reach another's parameters."""
        refs = (
            ref
            for held in self._optimizers()
            for ref in held.trainable[:LOOKED_AT] + held.trainable[-LOOKED_AT:]
        )
        gradients = (getattr(ref(), "grad", None) for ref in refs)
        return {(id(gradient), gradient._version) for gradient in gradients if gradient is not None}

    def _called_by_script(self) -> bool:
        """A library that clears gradients between backwards, as SAM does, has used them."""
        for frame in outwards(sys._getframe(1)):
            if frame.f_code.co_name not in _PASSING_ON:
                if is_users(frame.f_code.co_filename):
                    self._where = describe(frame)
                    self._files = tuple({f.f_code.co_filename for f in user_frames(frame)})
                return is_users(frame.f_code.co_filename)
        return False

    def summary(self) -> Discarded | None:
        if not self._steps:
            return None
        reads, sets = sources.handles_gradients(self._files)
        return Discarded(
            self._steps, self._lost, self._first_step, self._where, self._new_batch, reads, sets
        )
