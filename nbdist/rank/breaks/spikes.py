"""Finds a spike of the loss before its update is applied. That takes waiting for the GPU."""

import copy
import math
import sys
from collections.abc import Callable
from typing import Any

from nbdist.common.spikes import RecentLosses
from nbdist.rank.core.runtime import Runtime
from nbdist.rank.introspect.cuda import started_cuda
from nbdist.rank.introspect.tensors import local, unobserved


class SpikeWatch:
    """As on the timeline, a step's loss is the sum over its micro-batches."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._recent = RecentLosses()
        self._usual_count = 0  # of micro-batches in a step
        self._is_whole = True  # the watch did not begin within this step
        self._seen_non_finite = False
        self.forget_step()

    def begin(self) -> None:
        """In the middle of a run, the timeline already knows the usual loss."""
        self._runtime.status.flush()
        self._recent = copy.deepcopy(self._runtime.losses.recent)
        self._is_whole = not self._runtime.stages.step
        self.forget_step()

    def forget_step(self) -> None:
        self._losses: list[float] = []
        self._found = False
        self._latest_inputs: Any = None
        self.inputs: Any = None  # of the step's micro-batch with the highest loss

    def forward(self, call: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A listener of `ModuleCalls`. The model is the first trainable module that is called."""
        if self._latest_inputs is None and _trains(module) and not self._runtime.stages.in_backward:
            self._latest_inputs = dict([*enumerate(args), *kwargs.items()]) if kwargs else args
        with self._runtime.module_calls.suspended():
            return call(*args, **kwargs)

    def read(self, tensors: Any) -> str | None:
        """Before each backward. Describes the spike, if the step has one with this loss."""
        loss = self._runtime.losses.of(tensors)
        inputs, self._latest_inputs = self._latest_inputs, None
        if loss is None or self._found or self._runtime.device.queue.capturing:
            return None
        with unobserved():
            value = float(local(loss))
        if math.isnan(value) or value >= max(self._losses, default=value):
            self.inputs = inputs
        self._losses.append(value)
        total, recent = sum(self._losses), copy.deepcopy(self._recent)
        is_high = recent.add(total)
        may_yet_fall = recent.usual < 0 and len(self._losses) < self._usual_count
        if math.isfinite(total):
            self._found = is_high and not may_yet_fall
        else:  # the first needs no history
            self._found, self._seen_non_finite = is_high or not self._seen_non_finite, True
        if not self._found:
            return None
        usual = "" if math.isnan(recent.usual) else f" against a recent {recent.usual:.4g}"
        return (
            f"The loss is {total:.4g}{usual}, and the update has not been applied. "
            "`_stage.inputs` has the batch."
        )

    def end_step(self) -> None:
        if self._losses and self._is_whole:
            self._recent.add(sum(self._losses))
        self._is_whole = True
        if not self._found:
            self._usual_count = len(self._losses)
        self.forget_step()

    def await_gradients(self) -> None:
        """On NCCL, Python would otherwise apply the update before a peer has seen its own loss."""
        cuda, queue = started_cuda(), self._runtime.device.queue
        if cuda is not None and not queue.capturing:
            for gpu in queue.gpus:
                cuda.current_stream(gpu).synchronize()


def _trains(module: Any) -> bool:
    with_grad = sys.modules["torch"].is_grad_enabled()
    return with_grad and any(parameter.requires_grad for parameter in module.parameters())
