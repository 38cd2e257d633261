"""Recognises tensor parallelism by what it does, so also where it is written by hand."""

import math
import sys
from types import FrameType
from typing import Any

from nbdist.protocol.parallelism import SummedActivations
from nbdist.protocol.records import Collective
from nbdist.protocol.zero import ZERO
from nbdist.rank.core.observer import Observer
from nbdist.rank.introspect.frames import outwards
from nbdist.rank.introspect.tensors import tensors_in

MOST_CALLS = 256
STEPS = 2

_WRAPPERS = ("DDP", "FSDP", ZERO, "SyncBatchNorm")


class SplitLayerWatch(Observer):
    """A group's first call inside a forward decides: a gather would bring the batches together."""

    def install(self) -> None:
        self._decided: set[str] = set()
        self._calls = 0

    def before_collective(self, call: Collective, tensors: list[Any]) -> None:
        stages = self.runtime.stages
        if stages.step >= STEPS or self._calls >= MOST_CALLS or stages.in_backward:
            return
        if call.group in self._decided or call.origin in _WRAPPERS or not tensors:
            return
        batch = _models_input(sys._getframe(1))
        if batch is None:
            return
        self._calls += 1
        if call.op != "all_reduce":
            self._decided.add(call.group)
        elif call.reduce in ("", "SUM") and _has_a_row_per_sample(tensors[0], batch):
            self._decided.add(call.group)
            self.runtime.emit(SummedActivations(call.group, call.where))


def _models_input(frame: FrameType) -> Any:
    """The first tensor that the outermost module on the stack was given."""
    calls = [caller for caller in outwards(frame) if caller.f_code.co_name == "_call_impl"]
    if not calls:
        return None
    given = calls[-1].f_locals
    return next(tensors_in([given.get("args"), given.get("kwargs")]), None)


def _has_a_row_per_sample(summed: Any, batch: Any) -> bool:
    """The batch may be its first axis or its second, or be flattened with the sequence."""
    if not summed.is_floating_point() or summed.ndim < 2 or not batch.ndim or batch.is_nested:
        return False
    leading = tuple(summed.shape[:-1])
    return batch.shape[0] in leading[:2] or leading == (math.prod(batch.shape[:2]),)
