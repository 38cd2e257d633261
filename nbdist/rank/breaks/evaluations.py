"""Tells when an evaluation begins, whichever library runs it."""

import sys
from collections.abc import Callable
from typing import Any

from nbdist.rank.core.dynamo import uncompiled
from nbdist.rank.core.runtime import Runtime
from nbdist.rank.introspect.frames import outwards

# Trainers run the model without gradients in these too, for a reference or for samples.
_PARTS_OF_TRAINING = frozenset({"training_step", "train_batch"})


class EvaluationWatch:
    """One begins with `eval()` on a model in training, or else its first forward without grad."""

    def __init__(self, runtime: Runtime, began: Callable[[], None]) -> None:
        self._runtime, self._began = runtime, began
        self.under_way = False

    def forward(self, call: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A listener of `ModuleCalls`."""
        if not self.under_way and not sys.modules["torch"].is_grad_enabled():
            self._consider(module, whole=False)
        with self._runtime.module_calls.suspended():
            return call(*args, **kwargs)

    def set_mode(self, module: Any, training: bool) -> None:
        """For the outermost call of `Module.train`. Loading a model calls it too."""
        if "first_backward" not in self._runtime.stages.completed:
            return
        if training and self.under_way and self._is_model(module, whole=True):
            self.under_way = False
        elif not training and not self.under_way:
            self._consider(module, whole=True)

    @uncompiled
    def _consider(self, module: Any, *, whole: bool) -> None:
        stages = self._runtime.stages
        if stages.in_backward or stages.is_open("model_load", "lora_wrap", "distribute"):
            return
        callers = {frame.f_code.co_name for frame in outwards(sys._getframe())}
        if callers.isdisjoint(_PARTS_OF_TRAINING) and self._is_model(module, whole=whole):
            self.under_way = True
            self._began()

    def _is_model(self, module: Any, *, whole: bool) -> bool:
        """Not a teacher, and with `whole` not a layer that is kept in eval mode."""
        objects = self._runtime.stages.objects
        own = {id(weight) for weight in module.parameters() if weight.requires_grad}
        if objects.model is None:
            return bool(own)
        trained = {id(weight) for weight in objects.model.parameters() if weight.requires_grad}
        if whole:
            return bool(trained) and trained <= own
        return not trained.isdisjoint(own)
