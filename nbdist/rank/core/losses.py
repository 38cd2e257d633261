"""The loss that the script called backward on, without a loss scaler's factor."""

import sys
from collections.abc import Callable
from typing import Any

from nbdist.common.spikes import RecentLosses
from nbdist.rank.core.context import Context
from nbdist.rank.core.hooks import Hooks

FEATURE = "Reading the loss"

_UNSCALED = "_nbdist_unscaled"
_SCALERS = (
    ("torch.amp.grad_scaler", "GradScaler.scale"),
    ("torch.distributed.fsdp.sharded_grad_scaler", "ShardedGradScaler.scale"),
    ("deepspeed.runtime.engine", "DeepSpeedEngine.scale"),
)


class Losses(Hooks):
    def __init__(self, context: Context) -> None:
        self._context = context
        self._given_to_engine: Any = None
        self.recent = RecentLosses()  # of the steps that have been reported

    def install(self) -> None:
        for module, method in _SCALERS:
            self._context.patch(module, method, _scale, FEATURE)
        engine = "deepspeed.runtime.engine"
        self._context.patch(engine, "DeepSpeedEngine.backward", self._engine_backward, FEATURE)

    def of(self, tensors: Any) -> Any:
        """From the argument of `before_backward`: a tensor of one element, or None.

        Read it at once, since the script may change it in place later.
        """
        if self._given_to_engine is not None:
            tensors = self._given_to_engine
        if isinstance(tensors, list | tuple) and len(tensors) == 1:
            tensors = tensors[0]
        if not isinstance(tensors, sys.modules["torch"].Tensor) or tensors.numel() != 1:
            return None
        return getattr(tensors, _UNSCALED, tensors)

    def _engine_backward(
        self, call: Callable[..., Any], /, engine: Any, loss: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self._given_to_engine = loss
        try:
            return call(engine, loss, *args, **kwargs)
        finally:
            self._given_to_engine = None


def _scale(call: Callable[..., Any], /, scaler: Any, *args: Any, **kwargs: Any) -> Any:
    scaled = call(scaler, *args, **kwargs)
    if args and scaled is not args[0] and isinstance(scaled, sys.modules["torch"].Tensor):
        setattr(scaled, _UNSCALED, args[0])
    return scaled
