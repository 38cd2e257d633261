"""Tells when the saving of a checkpoint begins, whichever library does it."""

import functools
import io
import sys
from collections.abc import Callable, Mapping
from typing import Any

from nbdist.rank.core.runtime import Runtime

FEATURE = "The breakpoint save"

# A call of one of these is a whole checkpoint.
CHECKPOINTS = (
    ("transformers.trainer", "Trainer._save_checkpoint"),
    ("transformers.trainer", "Trainer.save_model"),
    ("accelerate.accelerator", "Accelerator.save_state"),
    ("accelerate.accelerator", "Accelerator.save_model"),
    ("lightning.pytorch.trainer.trainer", "Trainer.save_checkpoint"),
    ("pytorch_lightning.trainer.trainer", "Trainer.save_checkpoint"),
    ("lightning.fabric.fabric", "Fabric.save"),
    ("deepspeed.runtime.engine", "DeepSpeedEngine.save_checkpoint"),
)
# A checkpoint may take several of these, so only the first after each step counts.
PARTS = (
    ("transformers.modeling_utils", "PreTrainedModel.save_pretrained"),
    ("peft.peft_model", "PeftModel.save_pretrained"),
    ("torch.distributed.checkpoint.state_dict_saver", "save"),
    ("torch.distributed.checkpoint.state_dict_saver", "async_save"),
    ("safetensors.torch", "save_file"),
)


def watch_saves(runtime: Runtime, wanted: Callable[[], bool], began: Callable[[], None]) -> None:
    watch = _SaveWatch(runtime, wanted, began)
    for module, path in CHECKPOINTS:
        runtime.patch(module, path, functools.partial(watch.save, True), FEATURE)
    for module, path in PARTS:
        runtime.patch(module, path, functools.partial(watch.save, False), FEATURE)
    runtime.patch("torch.serialization", "save", watch.torch_save, FEATURE)


class _SaveWatch:
    def __init__(
        self, runtime: Runtime, wanted: Callable[[], bool], began: Callable[[], None]
    ) -> None:
        self._runtime, self._wanted, self._began = runtime, wanted, began
        self._saving = False
        self._saved_at: int | None = None  # the step

    def save(self, whole: bool, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._wanted() or self._saving or not self._runtime.observing:
            return call(*args, **kwargs)
        earlier, self._saved_at = self._saved_at, self._runtime.stages.step
        self._saving = True
        try:
            if whole or earlier != self._saved_at:
                self._began()
            return call(*args, **kwargs)
        finally:
            self._saving = False

    def torch_save(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Scripts also use it for their data, and torch to pickle a tensor."""
        given = dict(zip(("obj", "f"), args, strict=False)) | kwargs
        has_state = isinstance(given.get("obj"), Mapping | sys.modules["torch"].nn.Module)
        if has_state and not isinstance(given.get("f"), io.BytesIO):
            return self.save(False, call, *args, **kwargs)
        return call(*args, **kwargs)
