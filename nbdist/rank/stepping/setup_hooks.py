"""Finds the stages that build a run: its group, its model, its adapter and its wrapper."""

import functools
import gc
import sys
import weakref
from collections.abc import Callable
from typing import Any

from nbdist.protocol.stages import STAGES
from nbdist.rank.core.observer import Observer

# Calls that run a stage and return soon after. A pause waits for their result.
ENCLOSING_CALLS = [
    ("accelerate.accelerator", "Accelerator.__init__"),
    ("accelerate.accelerator", "Accelerator.prepare"),
    ("accelerate.state", "PartialState.__init__"),
    ("torch.distributed.device_mesh", "init_device_mesh"),
]
# Calls with which a script frees a model that it is done with.
FREEING_CALLS = [("gc", "collect"), ("torch.cuda.memory", "empty_cache")]


class SetupHooks(Observer):
    def install(self) -> None:
        self._children: weakref.WeakSet[Any] = weakref.WeakSet()
        for stage in STAGES.values():
            for module, path in stage.calls:
                around = functools.partial(self._run, stage.name)
                self.runtime.patch(module, path, around, f"The stage {stage.name}")
        for module, path in ENCLOSING_CALLS:
            self.runtime.patch(module, path, self._enclose, f"Pausing after {path}")
        for module, path in FREEING_CALLS:
            self.runtime.patch(module, path, self._free, "Freeing a deleted model")
        # `to`, `cuda`, `half` and the like all end in this.
        self.runtime.patch(
            "torch.nn.modules.module", "Module._apply", self._convert, "A stage's facts"
        )
        fsdp2 = "torch.distributed.fsdp._fully_shard._fully_shard"
        self.runtime.patch(fsdp2, "fully_shard", self._shard, "The stage distribute")
        tensor_parallel = "torch.distributed.tensor.parallel.api"
        self.runtime.patch(
            tensor_parallel, "parallelize_module", self._split, "The stage distribute"
        )
        pipeline = "torch.distributed.pipelining.stage"
        self.runtime.patch(
            pipeline, "_PipelineStageBase.__init__", self._pipe, "The stage distribute"
        )

    def _run(self, stage: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        stages = self.runtime.stages
        if not self.runtime.observing or stages.is_open(stage):
            return call(*args, **kwargs)
        self._drop_deleted_model()
        with stages.running(stage):
            result = call(*args, **kwargs)
            self._keep_model(stage, result, args)
        stages.pause_with_result()
        return result

    def _free(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self.runtime.in_script:
            return call(*args, **kwargs)
        with self.runtime.stages.objects.letting_go():
            return call(*args, **kwargs)

    def _drop_deleted_model(self) -> None:
        """Before another takes up memory."""
        self._free(lambda: None)

    def _keep_model(self, stage: str, result: Any, args: tuple[Any, ...]) -> None:
        torch = sys.modules.get("torch")
        if torch is None:
            return
        if isinstance(result, tuple) and result:
            first = result[0]
        else:
            first = result
        for candidate in (first, *args[:1]):
            if isinstance(candidate, torch.nn.Module):
                self.runtime.stages.objects.model = candidate
                if stage == "distribute":
                    self.runtime.wrappers.add(candidate)
                return

    def _convert(self, call: Callable[..., Any], /, module: Any, *args: Any, **kwargs: Any) -> Any:
        stages = self.runtime.stages
        if stages.step:
            self._drop_deleted_model()
        result = call(module, *args, **kwargs)
        last = STAGES.get(stages.objects.name or "")
        building = last is not None and last.builds_the_run
        if module is stages.objects.model and building and self.runtime.in_script:
            stages.model_converted()
        return result

    def _enclose(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self.runtime.in_script:
            return call(*args, **kwargs)
        stages = self.runtime.stages
        before = len(stages.completed)
        with stages.enclosing():
            result = call(*args, **kwargs)
        if len(stages.completed) > before:
            stages.pause_with_result()
        return result

    def _shard(self, call: Callable[..., Any], /, module: Any, *args: Any, **kwargs: Any) -> Any:
        return self._layer_by_layer(call, module, args, kwargs, wraps=True)

    def _split(self, call: Callable[..., Any], /, module: Any, *args: Any, **kwargs: Any) -> Any:
        return self._layer_by_layer(call, module, args, kwargs, wraps=False)

    def _pipe(self, call: Callable[..., Any], /, stage: Any, *args: Any, **kwargs: Any) -> None:
        stages = self.runtime.stages
        if not self.runtime.observing or stages.is_open("distribute"):
            call(stage, *args, **kwargs)
            return
        with stages.running("distribute"):
            call(stage, *args, **kwargs)
            stages.objects.model = stage.submod
        stages.pause_with_result()

    def _layer_by_layer(
        self, call: Callable[..., Any], module: Any, args: Any, kwargs: Any, *, wraps: bool
    ) -> Any:
        """The stage lasts until the call gets the root. A wrapper averages gradients."""
        stages = self.runtime.stages
        if not self.runtime.observing:
            return call(module, *args, **kwargs)
        if not stages.is_open("distribute"):
            stages.begin("distribute", open_ended=True)
            self._children = weakref.WeakSet(_every_submodule())
        with stages.guard():
            result = call(module, *args, **kwargs)
        if not isinstance(module, list):
            stages.objects.model = module
            if wraps:
                self.runtime.wrappers.add(module)
            if module not in self._children:
                stages.end()
                stages.pause_with_result()
        return result


def _every_submodule() -> list[Any]:
    """A module does not know its parent, so ask every module for its children."""
    base = sys.modules["torch"].nn.Module
    modules = (item for item in gc.get_objects() if issubclass(type(item), base))
    children = (child for module in modules for child in vars(module).get("_modules", {}).values())
    return [child for child in children if child is not None]
