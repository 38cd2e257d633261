"""Reports rank 0's settings as they become known, until its first step."""

import contextlib
import io
import os
import re
import shlex
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nbdist.common.masking import MASK, mask_environment
from nbdist.common.nesting import flattened
from nbdist.protocol.setup import Settings
from nbdist.rank.core.hooks import StageObjects
from nbdist.rank.core.observer import Observer
from nbdist.rank.introspect.tensors import unobserved
from nbdist.rank.introspect.zero import is_engine
from nbdist.rank.setup import readers
from nbdist.rank.silent.async_reader import AsyncReader

MOST_CONFIGS = 32
LARGEST_CONFIG = 2**16  # bytes

_CONFIG = re.compile(r"\.(?:ya?ml|json5?|jsonnet|toml|ini|cfg|conf|gin|args)$")
# Libraries read these by themselves, and models and checkpoints are compared in other ways.
_NOT_THE_USERS = re.compile(r"/\.\w|/(?:models|datasets)--|/checkpoint-\d+/|/wandb/")
_MAY_BE_A_KEY = re.compile(r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{20,}")


class SettingsReporter(Observer):
    def install(self) -> None:
        # Before any import has added to it, so that a warm rank's equals a cold one's.
        self._environment = dict(os.environ)
        self._arguments: Callable[[], Any] = lambda: None
        self._files: dict[str, str] = {}
        self._readings = AsyncReader()
        self._reporting = False
        method, feature = "TrainingArguments.__post_init__", "Reading TrainingArguments"
        self.runtime.patch("transformers.training_args", method, self._arguments_made, feature)

    def _arguments_made(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._arguments = weakref.ref(args[0])
        return call(*args, **kwargs)

    def start(self) -> None:
        self._sent: dict[str, dict[str, str]] = {}
        plan = self.runtime.plan
        self._reporting = plan.rank == 0
        if self._reporting:
            variables = (self._environment | plan.env).items()
            self._report("environment", {n: _MAY_BE_A_KEY.sub(MASK, v) for n, v in variables})

    def file_read(self, path: str) -> None:
        if self._reporting and not _NOT_THE_USERS.search(path):
            self._read_config(path)

    def _read_config(self, name: str) -> None:
        if not _CONFIG.search(name) or len(self._files) >= MOST_CONFIGS:
            return
        with contextlib.suppress(OSError, ValueError):
            path = Path(name).absolute()
            if path.is_file() and path.stat().st_size <= LARGEST_CONFIG:
                with io.FileIO(path) as file:  # `open` would count as the script's own access
                    self._files.setdefault(str(path), file.readall().decode(errors="replace"))

    def before_forward(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._reporting:
            self._report("torch", readers.torch_switches())

    def stage_ended(self, stage: str, objects: StageObjects) -> None:
        self._readings.poll()
        if not self._reporting:
            return
        if stage in ("model_load", "lora_wrap", "first_forward") and objects.model is not None:
            self._report("model", readers.model_settings(objects.model))
        if stage == "distribute" and is_engine(objects.model):
            self._report("DeepSpeed", getattr(objects.model._config, "_param_dict", {}))
        elif stage == "first_forward":
            with unobserved():
                self._readings.take(readers.weight_checksums(objects.model), self._report_weights)
        elif stage == "optimizer_step":
            self._report("optimizer", readers.optimizer_settings(objects.optimizer))
            self._reporting = False

    def _report_weights(self, checksums: list[int]) -> None:
        if checksums:
            self._send("weights", {"fingerprint": f"{hash(tuple(checksums)) % 2**32:08x}"})

    def stage_began(self, stage: str) -> None:
        self._report_so_far()

    def failed(self, error: BaseException) -> None:
        self._report_so_far()

    def finished(self) -> None:
        self._report_so_far()

    def _report_so_far(self) -> None:
        if not self._reporting:
            return
        if "command" not in self._sent:
            self._send("command", {"line": shlex.join(map(str, sys.argv))})
            for word in map(str, sys.argv[1:]):
                self._read_config(word.rpartition("=")[2].removeprefix("@"))
        self._report("versions", readers.versions())
        self._send("files", dict(self._files))
        if (arguments := self._arguments()) is not None:
            self._report("TrainingArguments", readers.training_arguments(arguments))

    def _report(self, section: str, values: readers.Values) -> None:
        self._send(section, mask_environment(flattened(values)))

    def _send(self, section: str, values: dict[str, str]) -> None:
        if values != self._sent.get(section, {}):
            self._sent[section] = values
            self.runtime.emit(Settings(section, values))
