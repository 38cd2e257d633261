"""Tells the verdict on a rank that ran out of memory which search to offer."""

import re
from pathlib import Path
from typing import Any

from nbdist.protocol.trials import BatchSize
from nbdist.rank.core.observer import Observer
from nbdist.rank.introspect.frames import describe_error
from nbdist.rank.introspect.tensors import tensors_in

_OPTION = re.compile(r"""["']--([\w-]+)["']""")


class BatchSizeWatch(Observer):
    def start(self) -> None:
        self._rows: int | None = None

    def before_forward(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        batches = (tensor for tensor in tensors_in([args, kwargs]) if tensor.dim())
        self._rows = next((tensor.size(0) for tensor in batches), None)

    def failed(self, error: BaseException) -> None:
        described = describe_error(error)
        if "out of memory" not in described.message:
            return
        in_trainer = any("/transformers/trainer.py" in frame.file for frame in described.frames)
        if found := self._in_the_command() or self._by_the_inputs(in_trainer=in_trainer):
            self.runtime.emit(found)

    def _in_the_command(self) -> BatchSize | None:
        from nbdist.launching.settings import names_a_batch, settings_in

        written = {
            setting.key: int(setting.value)
            for setting in reversed(settings_in(self.runtime.plan.program.args, ".", "batch"))
            if names_a_batch(setting.key) and setting.value.isdecimal() and int(setting.value)
        }  # in reverse, so that the command line wins over its configs
        found = [BatchSize(name, value) for name, value in written.items()]
        return max(found[::-1], key=lambda batch: batch.value == self._rows, default=None)

    def _by_the_inputs(self, *, in_trainer: bool) -> BatchSize | None:
        from nbdist.launching.settings import as_key, names_a_batch

        if not self._rows:
            return None
        program, name = self.runtime.plan.program, "batch_size"
        if in_trainer:
            name = "per_device_train_batch_size"
        if program.kind == "script" and Path(program.target).is_file():
            options = _OPTION.findall(Path(program.target).read_text(errors="replace"))
            name = next(filter(names_a_batch, map(as_key, options)), name)
        return BatchSize(name, self._rows)
