"""Notes which of the user's files a trial reads, and hands it the edited ones in their place."""

import os
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import msgspec

from nbdist.protocol.trials import EDITS_VARIABLE, Edit, FilesRead, edited
from nbdist.protocol.user_code import is_users
from nbdist.rank.core.hooks import question
from nbdist.rank.core.observer import Observer

FEATURE = "Finding the script's config"
MOST_FILES = 200  # configs come before the data

_NO_CONFIGS = ("/proc/", "/sys/", "/dev/")
_CACHES = ("/.cache/", "/models--", "/datasets--")


class ConfigReads(Observer):
    def start(self) -> None:
        self._opened: dict[str, None] = {}
        if (edits := self.runtime.plan.env.get(EDITS_VARIABLE)) is None:
            return
        self._edits = msgspec.json.decode(edits, type=dict[str, list[Edit]])
        for module in ("builtins", "io"):  # pathlib calls the second
            self.runtime.patch(module, "open", self._open, FEATURE)

    def _open(
        self, call: Callable[..., Any], /, file: Any, mode: str = "r", *args: Any, **options: Any
    ) -> Any:
        stream = call(file, mode, *args, **options)
        if isinstance(file, int) or not set(mode) <= set("rbt"):
            return stream
        if len(self._opened) >= MOST_FILES and not self._edits:
            return stream
        path = os.path.realpath(os.fsdecode(file))
        if len(self._opened) < MOST_FILES and _may_be_a_config(path):
            self._opened[path] = None
        if path not in self._edits:
            return stream
        stream.close()
        with call(path, "rb") as original, tempfile.TemporaryFile() as copy:
            copy.write(edited(original.read(), self._edits[path]))
            copy.seek(0)
            # The stream keeps the original's name, from which loaders find the files it includes.
            options["opener"] = lambda *_: os.dup(copy.fileno())
            return call(file, mode, *args, **options)

    @question
    def trial_files(self) -> FilesRead:
        files = (vars(module).get("__file__") for module in list(sys.modules.values()) if module)
        code = {os.path.realpath(file) for file in files if isinstance(file, str)}
        script = os.path.realpath(vars(sys.modules["__main__"]).get("__file__", ""))
        code.add(own := os.path.realpath(self.runtime.plan.program.target))
        return FilesRead(
            opened=tuple(path for path in self._opened if path not in code),
            imported=tuple(sorted(filter(_may_be_a_config, code - {script, own}))),
        )


def _may_be_a_config(path: str) -> bool:
    cached = any(cache in path for cache in _CACHES)
    return is_users(path) and not cached and not path.startswith(_NO_CONFIGS)
