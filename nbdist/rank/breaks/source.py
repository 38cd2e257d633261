"""What a rank tells of its source files, and of the frames that it is stopped in."""

import linecache
import os
import sys
from pathlib import Path
from types import FrameType
from typing import Any

import msgspec
from msgspec.structs import replace

from nbdist.machine.source_lines import canonical, find_file, locate
from nbdist.protocol.breakpoints import Line
from nbdist.protocol.program import FUNCTION_FILE
from nbdist.protocol.records import Frame
from nbdist.protocol.source import FrameKey, Listing, RankStack, Variable, keys_of
from nbdist.protocol.user_code import is_users
from nbdist.rank.breaks.variables import describe_variables
from nbdist.rank.core.hooks import question, side_question
from nbdist.rank.core.notebook_code import load_sources
from nbdist.rank.core.observer import Observer
from nbdist.rank.introspect.frames import MAX_FRAMES, describe, other_threads_frames, outwards
from nbdist.rank.introspect.modules import loaded_files
from nbdist.rank.introspect.paused_frame import PausedFrame, forget_later


class SourceQuestions(Observer):
    def start(self) -> None:
        if self.runtime.plan.program.kind == "function":
            load_sources(Path(self.runtime.assignment.folder, FUNCTION_FILE).read_bytes())

    @side_question
    def locate_line(self, name: str, line: int) -> Line:
        found = locate(self._find(name), line)
        return Line(self._lasting_name(found.file), found.line)

    @side_question
    def listing(self, file: str | None) -> Listing | None:
        """As it was loaded, where that is known. None is the script itself."""
        name = file or self._script()
        if name is None:
            return None
        path = self._find(name)
        return Listing(self._lasting_name(path), "".join(linecache.getlines(path)))

    @side_question
    def stack(self) -> RankStack:
        place, entries = self.runtime.cells.place, self._entries()
        current = (index for index, (frame, _) in enumerate(entries) if frame is place.frame)
        return RankStack(self._described(entries), next(current, None))

    @question
    def variables(self, frame: Any) -> list[Variable] | None:
        key, entries = msgspec.convert(frame, FrameKey), self._entries()
        keys = keys_of(self._described(entries))
        if key not in keys:
            return None
        live = entries[keys.index(key)][0]
        names = dict(live.f_locals)
        forget_later(live)
        return describe_variables(names)

    def _entries(self) -> list[tuple[FrameType, int]]:
        """The outermost first, and with the library's frames inside the one that cells run in."""
        place = self.runtime.cells.place
        entries = place.stack()
        if place.error is None and place.frame is not None:
            for innermost in (sys._getframe(1), *other_threads_frames().values()):
                if place.frame in outwards(innermost):
                    entries = PausedFrame(innermost).stack()
        if place.line is not None:
            entries = [(f, place.line if f is place.frame else line) for f, line in entries]
        return entries[::-1][-MAX_FRAMES:]

    def _described(self, entries: list[tuple[FrameType, int]]) -> tuple[Frame, ...]:
        frames = filter(None, (describe(*entry) for entry in entries))
        return tuple(replace(f, file=self._lasting_name(canonical(f.file))) for f in frames)

    def _script(self) -> str | None:
        program = self.runtime.plan.program
        if program.kind in ("script", "cell") and Path(program.target).is_file():
            return program.target
        cells = (name for name in list(linecache.cache) if name.startswith("<cell In["))
        return next(cells, getattr(sys.modules["__main__"], "__file__", None))

    def _find(self, name: str) -> str:
        folders = [os.curdir, str(Path(self.runtime.plan.program.target).parent), *sys.path]
        loaded = list(loaded_files(list(sys.modules)))
        own = [file for file in loaded if is_users(file) and file.endswith(os.sep + name)]
        return find_file(name, folders, own or loaded)

    def _lasting_name(self, file: str) -> str:
        """The script of a `%%dist_launch` cell is in another folder in each run."""
        if Path(file).parent == Path(canonical(self.runtime.assignment.folder)):
            return Path(file).name
        return file
