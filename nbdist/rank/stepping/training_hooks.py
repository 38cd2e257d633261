"""Finds the stages of training, and counts optimizer steps."""

import functools
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from nbdist.protocol.zero import SkippedStep
from nbdist.rank.core.dynamo import uncompiled
from nbdist.rank.core.observer import Observer
from nbdist.rank.introspect.frames import outwards
from nbdist.rank.introspect.tensors import tensors_in
from nbdist.rank.introspect.tracing import is_fake
from nbdist.rank.introspect.zero import scales_loss

# A forward inside one of these is not the model's first forward.
_OWN_FORWARDS = ("model_load", "lora_wrap", "generate", "first_forward")

_ENGINE = "deepspeed.runtime.engine"
MOST_SKIPS_NOTED = 64


class TrainingHooks(Observer):
    def install(self) -> None:
        self._step_frame: FrameType | None = None
        self._in_engine_step = self._in_engine_update = False
        self._skips = 0
        runtime, imports = self.runtime, self.runtime.imports
        generation = "transformers.generation.utils"
        runtime.patch(generation, "GenerationMixin.generate", self._generate, "The stage generate")
        runtime.patch("torch.autograd", "backward", self._backward, "The stage first_backward")
        runtime.module_calls.listen(self._forward)
        imports.when_imported("torch.optim.optimizer", self._hook_steps, "Counting steps")
        feature = "Counting DeepSpeed's steps"
        runtime.patch(_ENGINE, "DeepSpeedEngine.step", self._engine_step, feature)
        runtime.patch(_ENGINE, "DeepSpeedEngine._take_model_step", self._engine_update, feature)

    def _generate(self, call: Callable[..., Any], /, model: Any, *args: Any, **kwargs: Any) -> Any:
        stages = self.runtime.stages
        if (
            not self.runtime.observing
            or "generate" in stages.completed
            or stages.is_open("generate")
        ):
            return call(model, *args, **kwargs)
        return self._run_model("generate", functools.partial(call, model), model, args, kwargs)

    def _run_model(
        self,
        stage: str,
        call: Callable[..., Any],
        model: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        stages = self.runtime.stages
        with stages.running(stage):
            if stage == "first_forward":
                stages.objects.model = model
                self.runtime.notify("before_forward", model, args, kwargs)
            output = call(*args, **kwargs)
            inputs: Any = args
            if kwargs:
                inputs = dict([*enumerate(args), *kwargs.items()])
            stages.objects.inputs, stages.objects.output = inputs, output
            if stage == "first_forward":
                self.runtime.module_calls.stop(self._forward)
        stages.pause_with_result()
        return output

    def _forward(self, call: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if next(module.parameters(), None) is None:  # a loss or a transform
            return call(*args, **kwargs)
        with self.runtime.module_calls.suspended():
            if self._is_the_model(module, [args, kwargs]):
                return self._run_model("first_forward", call, module, args, kwargs)
            return call(*args, **kwargs)

    @uncompiled
    def _is_the_model(self, module: Any, inputs: Any) -> bool:
        stages, wrappers = self.runtime.stages, self.runtime.wrappers
        if stages.is_open(*_OWN_FORWARDS) or stages.in_backward or _any_fake(inputs):
            return False
        if not wrappers or any(part in wrappers for part in module.modules()):
            return True
        # Beside a wrapper, a reference model or a no-grad pass over the bare one does not count.
        trainable = any(parameter.requires_grad for parameter in module.parameters())
        return trainable and bool(sys.modules["torch"].is_grad_enabled())

    def _backward(self, call: Callable[..., Any], /, tensors: Any, *args: Any, **kw: Any) -> Any:
        runtime, stages = self.runtime, self.runtime.stages
        if stages.in_backward or not runtime.observing or _any_fake(tensors):
            return call(tensors, *args, **kw)
        if "first_backward" in stages.completed:
            return self._run_backward(call, tensors, args, kw)
        runtime.module_calls.stop(self._forward)
        with stages.running("first_backward"):
            self._run_backward(call, tensors, args, kw)
            stages.objects.inputs = tensors
        return runtime.pauses.checkpoint()

    def _run_backward(
        self, call: Callable[..., Any], tensors: Any, args: tuple[Any, ...], kw: dict[str, Any]
    ) -> None:
        self.runtime.notify("before_backward", tensors)
        self.runtime.stages.in_backward = True
        try:
            call(tensors, *args, **kw)
        finally:
            self.runtime.stages.in_backward = False
        self.runtime.notify("after_backward")

    def _hook_steps(self, optimizers: ModuleType) -> None:
        optimizers.register_optimizer_step_pre_hook(self._before_step)
        optimizers.register_optimizer_step_post_hook(self._after_step)

    def _before_step(self, optimizer: Any, *_: Any) -> None:
        stages = self.runtime.stages
        if stages.in_backward or not self.runtime.observing or _holds_fakes(optimizer):
            return
        if self._in_engine_update or stages.is_open("distribute"):
            return  # ZeRO steps each group by itself, and may step once to make the state
        frame = sys._getframe(1)
        if self._step_frame is not None and self._step_frame in outwards(frame):
            return  # one optimizer wraps another
        self._step_frame = frame
        self._begin_step(optimizer)

    def _begin_step(self, optimizer: Any) -> None:
        stages = self.runtime.stages
        stages.objects.optimizer = optimizer
        if stages.step == 0:
            stages.abandon("optimizer_step")  # an earlier attempt raised, and the script caught it
            stages.begin("optimizer_step")
        self.runtime.notify("before_step", optimizer)

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if sys._getframe(1) is not self._step_frame:
            return
        self._step_frame = None
        self._end_step(optimizer)
        self.runtime.pauses.checkpoint()

    def _end_step(self, optimizer: Any, skipped: SkippedStep | None = None) -> None:
        stages = self.runtime.stages
        stages.skipped = skipped
        stages.count_step()
        self.runtime.notify("after_step", optimizer)
        if stages.step == 1:
            stages.end()

    def _engine_step(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """It is called for every micro-batch. A pause waits until its counters are up to date."""
        before, self._in_engine_step = self.runtime.stages.step, True
        try:
            result = call(*args, **kwargs)
        finally:
            self._in_engine_step = False
        if self.runtime.stages.step != before:
            self.runtime.pauses.checkpoint()
        return result

    def _engine_update(
        self, call: Callable[..., Any], /, engine: Any, *args: Any, **kw: Any
    ) -> Any:
        """One step of the engine's `global_steps`, which counts those that it skips too."""
        if not self.runtime.observing:
            return call(engine, *args, **kw)
        self._begin_step(engine.optimizer)
        self._in_engine_update = True
        try:
            result = call(engine, *args, **kw)
        finally:
            self._in_engine_update = False
        self._end_step(engine.optimizer, self._note_skip(engine))
        if not self._in_engine_step:  # a pipeline's schedule calls this directly
            self.runtime.pauses.checkpoint()
        return result

    def _note_skip(self, engine: Any) -> SkippedStep | None:
        if engine.was_step_applied():
            return None
        note = SkippedStep(self.runtime.stages.step + 1, scales_loss(engine))
        self._skips += 1
        if self._skips <= MOST_SKIPS_NOTED:
            self.runtime.emit(note)
        return note


def _any_fake(value: Any) -> bool:
    if type(value) is sys.modules["torch"].Tensor:  # a loss, at every step
        return bool(value.is_meta)
    return any(map(is_fake, tensors_in(value)))


def _holds_fakes(optimizer: Any) -> bool:
    for group in getattr(optimizer, "param_groups", ()):
        for parameter in group["params"]:
            return is_fake(parameter)
    return False
