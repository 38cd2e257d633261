"""Counts how many half-precision weights a step changes. A small update is rounded away."""

import heapq
import sys
from typing import Any

from nbdist.protocol.steps import Rounding
from nbdist.rank.introspect.tensors import short_dtype
from nbdist.rank.silent.async_reader import AsyncReader
from nbdist.rank.steps.held import Held
from nbdist.rank.steps.samples import window_of

TENSORS = 4  # the largest
STEPS = 8  # and as many again whenever the learning rate has doubled


class RoundingWatch:
    def __init__(self, held: Held, optimizer: Any, readings: AsyncReader) -> None:
        self.found: Rounding | None = None
        self._readings = readings
        self._rate, self._steps = 0.0, 0
        self._before: list[tuple[Any, Any, Any]] = []  # a window, its copy, and where it may change
        largest = heapq.nlargest(TENSORS, held.trainable, key=lambda ref: ref().numel())
        self._refs = []
        # Other optimizers may keep what is rounded away, or round at random.
        if type(optimizer).__module__.startswith("torch.optim"):
            self._refs = [ref for ref in largest if ref().element_size() == 2]

    def is_due(self, rate: float | None) -> bool:
        return bool(self._refs and rate and (self._steps < STEPS or rate > 2 * self._rate))

    def before_step(self, rate: float) -> None:
        if rate > 2 * self._rate:
            self._rate, self._steps = rate, 0
        self._steps += 1
        self._before = []
        for ref in self._refs:
            window = window_of(ref(), self._steps)
            gradient = window_of(getattr(ref(), "grad", None), self._steps)
            if window is not None and gradient is not None and window.shape == gradient.shape:
                self._before.append((window, window.clone(), gradient.isfinite() & (gradient != 0)))

    @property
    def is_reading(self) -> bool:
        return bool(self._before)

    def after_step(self) -> None:
        before, self._before = self._before, []
        torch, dtype, rate = sys.modules["torch"], short_dtype(before[0][0]), self._rate
        here = [parts for parts in before if parts[0].device == before[0][0].device]
        may_change = torch.cat([mask for _, _, mask in here])
        changed = torch.cat([(now != old) & mask for now, old, mask in here])

        def arrived(counts: list[Any]) -> None:
            found = self.found
            if found is None or found.lr != rate:
                found = Rounding(dtype, rate, 0, 0, 0)
            sampled, moved = found.sampled + counts[0], found.changed + counts[1]
            self.found = Rounding(dtype, rate, found.steps + 1, sampled, moved)

        self._readings.take([may_change.sum(), changed.sum()], arrived)
