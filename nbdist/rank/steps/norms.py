"""The gradient norm of a step: the script's own if it clips, or else ours when there is time."""

import math
import sys
from collections.abc import Callable
from typing import Any

from nbdist.rank.core.runtime import Runtime
from nbdist.rank.introspect.tensors import plain, unobserved
from nbdist.rank.introspect.zero import is_deepspeed_optimizer
from nbdist.rank.silent.async_reader import AsyncReader, Then
from nbdist.rank.steps.held import Held

FEATURE = "Reading the gradient norm"

# Estimates in microseconds. They are not measured, so that all ranks read at the same steps.
FIRST_CREDIT = 40_000
CREDIT_PER_STEP = 60
PER_READING = 15
PER_TENSOR = 5
ELEMENTS_PER_MICROSECOND = {"cpu": 2_000, "cuda": 300_000}


class GradientNorms:
    def __init__(self, runtime: Runtime, readings: AsyncReader) -> None:
        self._runtime, self._readings = runtime, readings
        self._credit = float(FIRST_CREDIT)
        self._clips = 0
        self._clipped: Any = None
        clipping = "torch.nn.utils.clip_grad"
        runtime.patch(clipping, "clip_grad_norm_", self._clip, FEATURE, compiled_too=False)
        fsdp = "torch.distributed.fsdp.fully_sharded_data_parallel"
        runtime.patch(fsdp, "FullyShardedDataParallel.clip_grad_norm_", self._clip, FEATURE)

    def _clip(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        norm = call(*args, **kwargs)
        if self._runtime.observing:
            kind = args[2] if len(args) > 2 else kwargs.get("norm_type", 2)
            self._clips += 1
            self._clipped = norm if kind == 2 else None
        return norm

    @property
    def clipped(self) -> bool:
        return bool(self._clips)

    def backward_begins(self) -> None:
        self._clips, self._clipped = 0, None

    def read(self, optimizer: Any, held: Held, then: Then) -> None:
        """Before a step. If the norm is not known, `then` is not called."""
        clips, clipped = self._clips, self._clipped
        self.backward_begins()
        self._credit = min(FIRST_CREDIT, self._credit + CREDIT_PER_STEP)
        if clips == 1 and clipped is not None:
            with unobserved():
                self._readings.take([plain(clipped)], then)
        elif self._credit > 0 and held.all and not is_deepspeed_optimizer(optimizer):
            with unobserved():
                self._readings.take([self._compute(optimizer, held)], then)

    def _compute(self, optimizer: Any, held: Held) -> Any:
        gradients = [g for ref in held.all if (g := gradient_of(ref())) is not None]
        self._credit -= PER_READING + PER_TENSOR * len(held.all)
        if len({gradient.device for gradient in gradients}) != 1:
            return None
        speed = ELEMENTS_PER_MICROSECOND.get(gradients[0].device.type, math.inf)
        self._credit -= held.elements / speed
        torch = sys.modules["torch"]
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)).float())
        scale = getattr(optimizer, "grad_scale", None)  # a fused optimizer unscales by itself
        if scale is not None and scale.device == norm.device:
            return norm / scale
        return norm


def deepspeeds_norm(optimizer: Any) -> Any:
    """After its step. It stays a plain 0 if the engine had no use for it."""
    norm = vars(optimizer).get("_global_grad_norm")
    if isinstance(norm, float) and norm:
        return sys.modules["torch"].tensor(norm, device="cpu")
    if isinstance(norm, sys.modules["torch"].Tensor):
        return norm
    return None


def gradient_of(parameter: Any) -> Any:
    """This rank's elements of it, or None."""
    gradient = getattr(parameter, "grad", None)
    if gradient is None:
        return None
    if type(gradient) is sys.modules["torch"].Tensor and not gradient.is_sparse:
        return gradient
    return plain(gradient)
