"""Sends the text of the user's own source files, each soon after it is loaded."""

import linecache
import os
import sys
import zlib

from nbdist.errors import NbdistError
from nbdist.machine.source_lines import read_source
from nbdist.protocol.source import SourceFiles
from nbdist.protocol.user_code import is_users
from nbdist.rank.core.observer import Observer
from nbdist.rank.introspect.modules import loaded_files, module_text

MOST_FILES = 1000
LARGEST_FILE = 2**18  # characters
# An editable install counts as the user's code, and must not take the room of the project's files.
ROOM = {"project": 2**20, "elsewhere": 2**18}


class SourceReporter(Observer):
    def install(self) -> None:
        self.start()

    def start(self) -> None:
        """An attached process starts again with each notebook that it joins."""
        self._loaded: tuple[int, str | None] | None = None
        self._modules: set[str] = set()
        self._sent: set[str] = set()
        self._room = dict(ROOM)

    def reporting(self) -> None:
        script = module_text("__main__", "__file__")
        if self.runtime.plan.rank or self._loaded == (len(sys.modules), script):
            return
        self._loaded = len(sys.modules), script
        modules = [name for name in list(sys.modules) if name not in self._modules]
        self._modules.update(modules)
        own = [file for file in loaded_files(modules) if file.endswith(".py") and is_users(file)]
        if script and is_users(script):
            own.insert(0, os.path.abspath(script))  # noqa: PTH100
        own += [name for name in list(linecache.cache) if name.startswith("<cell In[")]
        note = SourceFiles({}, {})
        for file in own:
            if file not in self._sent and len(self._sent) < MOST_FILES:
                self._add(file, note)
        if note.files or note.too_large:
            self.runtime.link.send(note)

    def _add(self, file: str, note: SourceFiles) -> None:
        if not file.startswith((os.sep, "<")):  # torch.ops claims to be in `_ops.py`
            return
        self._sent.add(file)
        try:
            text = read_source(file)
        except NbdistError:
            return
        place = _place(file)
        if len(text) <= min(LARGEST_FILE, self._room[place]):
            self._room[place] -= len(text)
            note.files[file] = text
        else:
            note.too_large[file] = zlib.crc32(text.encode(errors="replace"))


def _place(file: str) -> str:
    script = os.path.abspath(module_text("__main__", "__file__") or file)  # noqa: PTH100
    if file.startswith(("<", os.path.dirname(script), os.getcwd())):  # noqa: PTH109, PTH120
        return "project"
    return "elsewhere"
