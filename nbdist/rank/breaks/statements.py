"""Turns Python's line events, of which one statement may have many, into statements."""

import ast
import functools
import linecache
import sys
from collections.abc import Mapping
from types import CodeType, FrameType
from typing import NamedTuple

from nbdist.machine.source_lines import canonical, statements_by_line
from nbdist.rank.introspect.frames import outwards

Lines = Mapping[str, frozenset[int]]  # the first lines of statements, by canonical file


@functools.lru_cache(maxsize=256)
def statements_of(file: str) -> dict[int, ast.stmt]:
    try:
        return statements_by_line("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # edited since it was loaded
        return {}


def has_statements(code: CodeType) -> bool:
    """A lambda or a comprehension is part of another's statement."""
    return code.co_name == "<module>" or not code.co_name.startswith("<")


def is_generated(code: CodeType) -> bool:
    """torch.compile gives its own code the file and the lines of the function that it replaces."""
    originals = getattr(sys.modules.get("torch._dynamo.utils"), "orig_code_map", ())
    return code.co_name.startswith("torch_dynamo_resume_in") or code in originals


def lines_in(code: CodeType, lines: Lines) -> frozenset[int]:
    """Those that this code runs itself, and not in a function that it defines."""
    wanted = lines.get(canonical(code.co_filename))
    if not wanted or not has_statements(code) or is_generated(code):
        return frozenset()
    table = statements_of(code.co_filename)
    return wanted & {table[line].lineno for _, _, line in code.co_lines() if line in table}


class _Position(NamedTuple):
    frame: int  # its id, since the frame itself would keep its tensors alive
    line: int
    offset: int
    under_way: bool = False  # the statement began before we looked


class Statements:
    """Picks, from the line events of some frames, those at which a statement begins."""

    def __init__(self) -> None:
        self._latest: dict[int, _Position] = {}  # by the id of the code

    def start_at(self, innermost: FrameType | None) -> None:
        """The statements that this frame and its callers are in do not begin again."""
        for frame in outwards(innermost):
            if statement := statements_of(frame.f_code.co_filename).get(frame.f_lineno):
                here = _Position(id(frame), statement.lineno, frame.f_lasti - 1, under_way=True)
                if self._latest.get(id(frame.f_code), ())[:2] != here[:2]:
                    self._latest[id(frame.f_code)] = here

    def beginning(self, frame: FrameType) -> int | None:
        """The first line of the statement that begins now, if one does."""
        code = frame.f_code
        table = statements_of(code.co_filename)
        if not table:  # there is no source
            return frame.f_lineno
        statement = table.get(frame.f_lineno)
        if statement is None:
            return None
        here = _Position(id(frame), statement.lineno, frame.f_lasti)
        before = self._latest.get(id(code))
        if before is None or not _goes_on(statement, before, here):
            self._latest[id(code)] = here
            return here.line
        if before.under_way or before.line != here.line:
            self._latest[id(code)] = here
        return None


def _goes_on(statement: ast.stmt, before: _Position, here: _Position) -> bool:
    if before.frame != here.frame:
        return False
    if isinstance(statement, ast.With | ast.AsyncWith):  # Python comes back to it for the exit
        inside = here.line <= before.line <= (statement.end_lineno or 0)
        return inside and here.offset > before.offset
    if isinstance(statement, ast.For | ast.AsyncFor):  # it jumps back, within its own line
        return before.line == here.line and here.offset != before.offset
    return before.line == here.line and here.offset > before.offset
