"""Tells when the saving of a checkpoint begins, whichever library does it."""

import functools
import io
import sys
from collections.abc import Callable, Mapping
from typing import Any

from nbdist.rank.core.observer import Observer

FEATURE = "Noticing saves"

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
# A checkpoint may take several of these.
PARTS = (
    ("transformers.modeling_utils", "PreTrainedModel.save_pretrained"),
    ("peft.peft_model", "PeftModel.save_pretrained"),
    ("torch.distributed.checkpoint.state_dict_saver", "save"),
    ("torch.distributed.checkpoint.state_dict_saver", "async_save"),
    ("safetensors.torch", "save_file"),
)


class SaveHooks(Observer):
    def install(self) -> None:
        self._saving = False
        patch = self.runtime.patch
        for module, path in CHECKPOINTS:
            patch(module, path, functools.partial(self._save, True), FEATURE)
        for module, path in PARTS:
            patch(module, path, functools.partial(self._save, False), FEATURE)
        patch("torch.serialization", "save", self._torch_save, FEATURE)

    def _save(self, whole: bool, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._saving or not self.runtime.observing:
            return call(*args, **kwargs)
        self._saving = True
        try:
            self.runtime.notify("before_save", whole)
            return call(*args, **kwargs)
        finally:
            self._saving = False

    def _torch_save(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Scripts also use it for their data, and torch to pickle a tensor."""
        given = dict(zip(("obj", "f"), args, strict=False)) | kwargs
        has_state = isinstance(given.get("obj"), Mapping | sys.modules["torch"].nn.Module)
        if has_state and not isinstance(given.get("f"), io.BytesIO):
            return self._save(False, call, *args, **kwargs)
        return call(*args, **kwargs)
