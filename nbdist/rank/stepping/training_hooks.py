"""Finds the stages of training, and counts optimizer steps."""

import functools
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from nbdist.rank.core.dynamo import compiling, uncompiled
from nbdist.rank.core.observer import Observer
from nbdist.rank.core.patching import wrap
from nbdist.rank.introspect.frames import outwards

# A forward inside one of these is not the model's first forward.
_OWN_FORWARDS = ("model_load", "lora_wrap", "generate", "first_forward")


class TrainingHooks(Observer):
    def install(self) -> None:
        self._unhook_forward: Callable[[], None] | None = None
        self._off_for_compiling = False
        self._step_frame: FrameType | None = None
        runtime, imports = self.runtime, self.runtime.imports
        generation = "transformers.generation.utils"
        runtime.patch(generation, "GenerationMixin.generate", self._generate, "The stage generate")
        runtime.patch("torch.autograd", "backward", self._backward, "The stage first_backward")
        imports.when_imported("torch", lambda _: self._hook_forward(), "The stage first_forward")
        imports.when_imported("torch.optim.optimizer", self._hook_steps, "Counting steps")
        callbacks = "torch._dynamo.callback"
        for name, under_way in (("run_start_callbacks", True), ("run_end_callbacks", False)):
            around = functools.partial(self._announce_compiling, under_way)
            runtime.patch(callbacks, f"CompilationCallbackHandler.{name}", around, "torch.compile")

    def _generate(self, call: Callable[..., Any], /, model: Any, *args: Any, **kwargs: Any) -> Any:
        stages = self.runtime.stages
        if (
            not self.runtime.in_script
            or "generate" in stages.completed
            or stages.is_open("generate")
        ):
            return call(model, *args, **kwargs)
        return self._run_model("generate", call, model, args, kwargs)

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
            output = call(model, *args, **kwargs)
            inputs: Any = args
            if kwargs:
                inputs = dict([*enumerate(args), *kwargs.items()])
            stages.objects.inputs, stages.objects.output = inputs, output
        stages.pause_with_result()
        return output

    # The hook on Module.__call__ is off while a model runs and for good after the first forward,
    # so that neither inner modules nor torch.compile ever meet it.

    def _hook_forward(self) -> None:
        if not {"first_forward", "first_backward"} & set(self.runtime.stages.completed):
            self._unhook_forward = wrap(sys.modules["torch"].nn, "Module.__call__", self._forward)

    def _drop_forward_hook(self) -> None:
        if self._unhook_forward is not None:
            self._unhook_forward()
            self._unhook_forward = None

    def _announce_compiling(self, under_way: bool, call: Callable[..., Any], /, *args: Any) -> Any:
        self.runtime.notify("compiling", under_way)
        return call(*args)

    def compiling(self, under_way: bool) -> None:
        if under_way:
            self._off_for_compiling = self._unhook_forward is not None
            self._drop_forward_hook()
        elif self._off_for_compiling:
            self._hook_forward()

    def _forward(self, call: Callable[..., Any], /, module: Any, *args: Any, **kwargs: Any) -> Any:
        if compiling() or self._unhook_forward is None or not self.runtime.in_script:
            return call(module, *args, **kwargs)
        if next(module.parameters(), None) is None:  # a loss or a transform
            return call(module, *args, **kwargs)
        self._drop_forward_hook()
        try:
            if self._is_the_model(module):
                return self._run_model("first_forward", call, module, args, kwargs)
            return call(module, *args, **kwargs)
        finally:
            self._hook_forward()

    @uncompiled
    def _is_the_model(self, module: Any) -> bool:
        stages, wrappers = self.runtime.stages, self.runtime.wrappers
        if stages.is_open(*_OWN_FORWARDS) or stages.in_backward:
            return False
        if not wrappers or any(part in wrappers for part in module.modules()):
            return True
        # Beside a wrapper, a reference model or a no-grad pass over the bare one does not count.
        trainable = any(parameter.requires_grad for parameter in module.parameters())
        return trainable and bool(sys.modules["torch"].is_grad_enabled())

    def _backward(self, call: Callable[..., Any], /, tensors: Any, *args: Any, **kw: Any) -> Any:
        runtime, stages = self.runtime, self.runtime.stages
        if compiling() or stages.in_backward or not runtime.in_script:
            return call(tensors, *args, **kw)
        if "first_backward" in stages.completed:
            return self._run_backward(call, tensors, args, kw)
        self._drop_forward_hook()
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
        if compiling() or stages.in_backward or not self.runtime.in_script:
            return
        frame = sys._getframe(1)
        if self._step_frame is not None and self._step_frame in outwards(frame):
            return  # one optimizer wraps another
        self._step_frame = frame
        stages.objects.optimizer = optimizer
        if stages.step == 0:
            stages.abandon("optimizer_step")  # an earlier attempt raised, and the script caught it
            stages.begin("optimizer_step")
        self.runtime.notify("before_step", optimizer)

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if compiling() or sys._getframe(1) is not self._step_frame:
            return
        stages = self.runtime.stages
        self._step_frame = None
        stages.count_step()
        self.runtime.notify("after_step", optimizer)
        if stages.step == 1:
            stages.end()
        self.runtime.pauses.checkpoint()
