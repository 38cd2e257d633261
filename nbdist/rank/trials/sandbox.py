"""The hooks of a rerun. They keep it from trackers and the hub, which no overlay covers.

The node's sandbox protects the files. Only where it has no overlay are saves hooked too.
"""

import errno
import functools
import inspect
import os
import pathlib
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from nbdist.protocol.evidence import error_key
from nbdist.protocol.sandbox import Confinement, SandboxedFailure, TrainingBegan
from nbdist.rank.core.observer import Observer
from nbdist.rank.core.patching import wrap
from nbdist.rank.core.tensor_files import READERS, WRITERS
from nbdist.rank.introspect.frames import describe_error
from nbdist.rank.trials.redirects import Redirects

FEATURE = "Protecting checkpoints and trackers from a rerun"
FILE_CLOCK_TICK = 0.01  # seconds by which a file's time may lag

Call = Callable[..., Any]

UPLOADS = (
    ("transformers.utils.hub", "PushToHubMixin.push_to_hub"),
    ("transformers.modeling_utils", "PreTrainedModel.push_to_hub"),
    ("transformers.trainer", "Trainer.push_to_hub"),
    ("mlflow", "set_tracking_uri"),
)
HUB_WRITES = ("create_repo", "create_branch", "create_commit", "upload_file", "upload_folder")

FOLDER_WRITERS = (
    ("transformers.modeling_utils", "PreTrainedModel.save_pretrained"),
    ("transformers.trainer", "Trainer.save_model"),
    ("peft.peft_model", "PeftModel.save_pretrained"),
    ("accelerate.accelerator", "Accelerator.save_state"),
)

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
        self._redirects: Redirects | None = None
        self._confinement = confinement = self.runtime.assignment.confinement
        if confinement is None:
            return
        self._scratch = Path(confinement.scratch)
        self._patch = patch = functools.partial(self.runtime.patch, feature=FEATURE)
        for module, name in UPLOADS:
            patch(module, name, _skip)
        patch("wandb", "init", _changing("mode", lambda _: "disabled"))
        logs = _changing("log_dir", lambda _: str(self._scratch / "tensorboard"))
        patch("torch.utils.tensorboard.writer", "SummaryWriter.__init__", logs)
        patch("torch.distributed.checkpoint", "save", self._save_shards)
        patch("transformers.training_args", "TrainingArguments.__post_init__", self._arguments)
        patch("transformers.trainer", "Trainer.train", _train_afresh)
        self.runtime.imports.when_imported("huggingface_hub.hf_api", _silence_hub, FEATURE)
        if confinement.level == "overlay":
            patch("os", "rename", _move_across_overlays)
            patch("os", "replace", _move_across_overlays)
        else:
            self._redirect(confinement)
        if accessor := getattr(pathlib, "_normal_accessor", None):  # Python 3.10 binds them early
            for name in ("rename", "replace", "unlink", "rmdir", "mkdir"):
                setattr(accessor, name, getattr(os, name))

    def stage_began(self, stage: str) -> None:
        if stage == "first_forward" and self._confinement is not None:
            self.runtime.link.send(TrainingBegan(time.time()))
            time.sleep(FILE_CLOCK_TICK)

    def _redirect(self, confinement: Confinement) -> None:
        redirects = self._redirects = Redirects(confinement)
        for module, name in FOLDER_WRITERS:
            self._patch(module, name, _skip)
        for module, name, argument in WRITERS:
            self._patch(module, name, _changing(argument, redirects.for_writing))
        for module, name, argument in READERS:
            self._patch(module, name, _changing(argument, redirects.for_reading))
        for name in ("remove", "unlink", "rmdir"):
            self._patch("os", name, redirects.remove)
        for name in ("rename", "replace"):
            self._patch("os", name, redirects.move)
        self._patch("os", "mkdir", redirects.make_folder)

    def _arguments(self, call: Call, /, arguments: Any) -> Any:
        vars(arguments).update(HARMLESS_TRAINER)
        if self._redirects is not None:
            arguments.output_dir = str(self._scratch / "output_dir")
        return call(arguments)

    def _save_shards(self, call: Call, /, *args: Any, **options: Any) -> Any:
        """A URL, or a writer other than the plain one, may lead to a bucket."""
        writer = type(options.get("storage_writer")).__name__
        remote = "://" in str(options.get("checkpoint_id"))
        if self._redirects is not None or remote or writer not in ("NoneType", "FileSystemWriter"):
            return None
        return call(*args, **options)

    def failed(self, error: BaseException) -> None:
        if self._confinement is None:
            return
        path = _file_of(error)
        if isinstance(error, PermissionError) and path and not _user_may_write(path):
            return
        redirected = bool(path and self._redirects and self._redirects.touched(path))
        described = describe_error(error)
        about = error_key(described.type, described.message)
        self.runtime.emit(SandboxedFailure(self._confinement.level, path, redirected, about=about))


def _file_of(error: BaseException) -> str | None:
    if isinstance(error, OSError) and isinstance(error.filename, str | bytes | os.PathLike):
        return os.fsdecode(error.filename)
    return None


def _user_may_write(file: str) -> bool:
    """Landlock has no say in `os.access`."""
    path = Path(file).absolute()
    nearest = next(known for known in (path, *path.parents) if os.access(known, os.F_OK))
    return os.access(nearest, os.W_OK)


def _skip(*_: Any, **__: Any) -> None:
    return None


def _changing(argument: str, change: Callable[[Any], Any]) -> Call:
    def around(call: Call, /, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(call).bind(*args, **kwargs)
        bound.arguments[argument] = change(bound.arguments.get(argument))
        return call(*bound.args, **bound.kwargs)

    return around


def _train_afresh(call: Call, /, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """The run's own checkpoint may leave no step to take, and brings its batch size back."""

    def unless_own(checkpoint: Any) -> Any:
        if isinstance(checkpoint, str | os.PathLike):
            own = Path(checkpoint).resolve().is_relative_to(Path(trainer.args.output_dir).resolve())
            if not own:
                return checkpoint
        return None

    return _changing("resume_from_checkpoint", unless_own)(call, trainer, *args, **kwargs)


def _move_across_overlays(call: Call, /, src: Any, dst: Any, **options: Any) -> None:
    """Linux renames nothing from one overlay to another, nor a folder of the lower layer."""
    try:
        call(src, dst, **options)
    except OSError as error:
        if error.errno != errno.EXDEV or any(options.values()):
            raise
        source, target = Path(os.fsdecode(src)), Path(os.fsdecode(dst))
        copy = target.with_name(f".nbdist-{os.getpid()}")
        if source.is_dir() and not source.is_symlink():
            shutil.copytree(source, copy, symlinks=True)
            call(copy, target)
            shutil.rmtree(source)
        else:
            shutil.copy2(source, copy, follow_symlinks=False)
            call(copy, target)
            source.unlink()


def _silence_hub(hf_api: ModuleType) -> None:
    def skip(_call: Call, _api: Any, /, repo_id: Any = None, *_: Any, **__: Any) -> Any:
        return SimpleNamespace(repo_id=repo_id)

    for name in HUB_WRITES:
        wrap(hf_api, f"HfApi.{name}", skip)
        for module in (hf_api, sys.modules["huggingface_hub"]):  # these were bound at import
            setattr(module, name, getattr(hf_api.api, name))
