"""Keeps a run that nbdist started by itself from touching checkpoints, trackers and the hub.

`nbdist.launching.rehearsal` has dealt with the command. This covers what scripts do in code.
"""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from nbdist.protocol.trials import SCRATCH_VARIABLE
from nbdist.rank.core.observer import Observer
from nbdist.rank.core.patching import wrap

FEATURE = "Protecting checkpoints and trackers from a rerun"

Call = Callable[..., Any]

SKIPPED = (
    ("transformers.modeling_utils", "PreTrainedModel.save_pretrained"),
    ("transformers.utils.hub", "PushToHubMixin.push_to_hub"),
    ("transformers.modeling_utils", "PreTrainedModel.push_to_hub"),
    ("transformers.trainer", "Trainer.push_to_hub"),
    ("transformers.trainer", "Trainer.save_model"),
    ("peft.peft_model", "PeftModel.save_pretrained"),
    ("accelerate.accelerator", "Accelerator.save_state"),
    ("torch.distributed.checkpoint", "save"),
    ("mlflow", "set_tracking_uri"),
)
HUB_WRITES = ("create_repo", "create_branch", "create_commit", "upload_file", "upload_folder")

# A function, and which of its arguments is the file.
WRITERS = (("torch", "save", "f"), ("safetensors.torch", "save_file", "filename"))
READERS = (("torch", "load", "f"), ("safetensors.torch", "load_file", "filename"))

HARMLESS_TRAINER = {
    "report_to": "none",
    "push_to_hub": False,
    "save_strategy": "no",
    "load_best_model_at_end": False,
    "auto_find_batch_size": False,  # it would hide the very error that a trial looks for
}


class Sandbox(Observer):
    def start(self) -> None:
        """Not in `install`: a run of the user's own must meet none of these hooks."""
        if not self.runtime.plan.watch.sandboxed or SCRATCH_VARIABLE not in os.environ:
            return
        self._scratch = Path(os.environ[SCRATCH_VARIABLE])
        patch = functools.partial(self.runtime.patch, feature=FEATURE)
        for module, name in SKIPPED:
            patch(module, name, lambda *_, **__: None)
        for module, name, argument in WRITERS:
            patch(module, name, _changing(argument, self._write_instead))
        for module, name, argument in READERS:
            patch(module, name, _changing(argument, self._read_instead))
        patch("os", "replace", self._move)
        patch("os", "rename", self._move)
        patch("wandb", "init", _changing("mode", lambda _: "disabled"))
        logs = _changing("log_dir", lambda _: str(self._scratch / "tensorboard"))
        patch("torch.utils.tensorboard.writer", "SummaryWriter.__init__", logs)
        patch("transformers.training_args", "TrainingArguments.__post_init__", self._arguments)
        # True means the latest checkpoint in the output folder, which is now empty.
        afresh = _changing("resume_from_checkpoint", lambda given: None if given is True else given)
        patch("transformers.trainer", "Trainer.train", afresh)
        self.runtime.imports.when_imported("huggingface_hub.hf_api", _silence_hub, FEATURE)

    def _arguments(self, call: Call, /, arguments: Any) -> Any:
        vars(arguments).update(HARMLESS_TRAINER, output_dir=str(self._scratch / "output_dir"))
        return call(arguments)

    def _twin(self, file: Any) -> Path | None:
        """Where a file outside the scratch folder is kept inside it."""
        if not isinstance(file, str | os.PathLike):
            return None
        path = Path(file).resolve()
        inside = path.is_relative_to(self._scratch)
        if inside:
            return None
        return self._scratch / "files" / path.relative_to(path.anchor)

    def _write_instead(self, file: Any) -> Any:
        twin = self._twin(file)
        if twin is None:
            return file
        twin.parent.mkdir(parents=True, exist_ok=True)
        return str(twin)

    def _read_instead(self, file: Any) -> Any:
        twin = self._twin(file)
        if twin is not None and twin.is_file():
            return str(twin)
        return file

    def _move(self, call: Call, /, src: Any, dst: Any, **options: Any) -> Any:
        """Careful scripts save under another name first, and then rename."""
        saved = self._read_instead(src)
        return call(saved, dst if saved is src else self._write_instead(dst), **options)


def _changing(argument: str, change: Callable[[Any], Any]) -> Call:
    def around(call: Call, /, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(call).bind(*args, **kwargs)
        bound.arguments[argument] = change(bound.arguments.get(argument))
        return call(*bound.args, **bound.kwargs)

    return around


def _silence_hub(hf_api: ModuleType) -> None:
    def skip(_call: Call, _api: Any, /, repo_id: Any = None, *_: Any, **__: Any) -> Any:
        return SimpleNamespace(repo_id=repo_id)

    for name in HUB_WRITES:
        wrap(hf_api, f"HfApi.{name}", skip)
        for module in (hf_api, sys.modules["huggingface_hub"]):  # these were bound at import
            setattr(module, name, getattr(hf_api.api, name))
