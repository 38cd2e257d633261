"""What a rank tells of its source files."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from nbdist.machine.source_lines import canonical, find_file, locate
from nbdist.protocol.breakpoints import Line
from nbdist.protocol.program import FUNCTION_FILE
from nbdist.protocol.user_code import is_users
from nbdist.rank.core.hooks import side_question
from nbdist.rank.core.notebook_code import load_sources
from nbdist.rank.core.observer import Observer
from nbdist.rank.core.script import search_path


class SourceQuestions(Observer):
    def start(self) -> None:
        if self.runtime.plan.program.kind == "function":
            load_sources(Path(self.runtime.assignment.folder, FUNCTION_FILE).read_bytes())

    @side_question
    def locate_line(self, name: str, line: int) -> Line:
        found = locate(self._find(name), line)
        return Line(self._lasting_name(found.file), found.line)

    def _find(self, name: str) -> str:
        folders = [os.curdir, search_path(self.runtime.plan.program), *sys.path]
        loaded = list(_loaded_files())
        own = [file for file in loaded if is_users(file) and file.endswith(os.sep + name)]
        return find_file(name, folders, own or loaded)

    def _lasting_name(self, file: str) -> str:
        """The script of a `%%dist_launch` cell is in another folder in each run."""
        if Path(file).parent == Path(canonical(self.runtime.assignment.folder)):
            return Path(file).name
        return file


def _loaded_files() -> Iterator[str]:
    for module in list(sys.modules.values()):
        try:
            file = object.__getattribute__(module, "__dict__").get("__file__")  # it may be lazy
        except AttributeError:
            continue
        if isinstance(file, str):
            yield file
