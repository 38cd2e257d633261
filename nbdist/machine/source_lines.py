"""From FILE:LINE as someone types it to a statement that can run."""

import ast
import functools
import linecache
import os
import tokenize
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType

from nbdist.errors import NbdistError
from nbdist.machine.parsing import parse_python
from nbdist.protocol.breakpoints import Line

Function = ast.FunctionDef | ast.AsyncFunctionDef

MOST_NAMED = 3


@functools.cache
def canonical(file: str) -> str:
    """One name for a file, however it was imported."""
    if file.startswith("<"):
        return file
    return os.path.realpath(file)


def find_file(name: str, folders: Iterable[str], loaded: Iterable[str] = ()) -> str:
    """`name` is a path from one of the folders, the end of a loaded file's path, or a cell."""
    for cell in (name, f"<cell {name}>"):
        if cell.startswith("<") and linecache.getlines(cell):
            return cell
    for folder in folders:
        path = os.path.join(folder, os.path.expanduser(name))  # noqa: PTH111, PTH118
        if os.path.isfile(path):  # noqa: PTH113
            return os.path.realpath(path)
    found = sorted({canonical(file) for file in loaded if file.endswith(os.sep + name)})
    if len(found) > 1:
        raise NbdistError(
            f"{name} could be {' or '.join(found[:MOST_NAMED])}; give more of its path."
        )
    if not found:
        raise NbdistError(
            f"There is no file {name}. Give its path from the script's folder, or for a library "
            "from the folder that it is installed in, as in transformers/trainer.py."
        )
    return found[0]


def read_source(file: str) -> str:
    """As it is now, which is what a restart would run."""
    if file.startswith("<"):
        return "".join(linecache.getlines(file))
    try:
        with tokenize.open(file) as source:
            return source.read()
    except (OSError, SyntaxError, UnicodeDecodeError) as error:
        raise NbdistError(f"{file} cannot be read: {error}.") from None


def locate(file: str, line: int) -> Line:
    """The statement that holds the line. For a `def`, the first that the function runs."""
    name, source = Path(file).name, read_source(file)
    try:
        statements = statements_by_line(source)
        code = compile(source, file, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        raise NbdistError(f"{name} is not valid Python: {error}.") from None
    compiled = {number for part in codes_in(code) for _, _, number in part.co_lines()}
    starts = {node.lineno for number, node in statements.items() if number in compiled}
    lines = source.removesuffix("\n").split("\n")
    if not 1 <= line <= len(lines):
        raise NbdistError(f"{name} has no line {line}; its lines are 1 to {len(lines)}.")
    statement = statements.get(line)
    is_blank = not lines[line - 1].partition("#")[0].strip()
    if statement is None or statement.lineno not in starts or is_blank:
        nearest = min((start for start in starts if start > line), default=max(starts, default=0))
        hint = f"; try {name}:{nearest}" if nearest else ""
        raise NbdistError(f"{name}:{line} has no code to stop at{hint}.")
    if isinstance(statement, Function):
        body = range(statement.lineno + 1, (statement.end_lineno or 0) + 1)
        return Line(file, min(starts.intersection(body), default=statement.lineno))
    return Line(file, statement.lineno)


def statements_by_line(source: str) -> dict[int, ast.stmt]:
    """Of a compound statement, only the lines of its header count."""
    table: dict[int, ast.stmt] = {}
    for node in ast.walk(parse_python(source)):
        if isinstance(node, ast.stmt) and not is_inert(node):
            for line in _own_lines(node):
                table.setdefault(line, node)
    return table


def is_inert(node: ast.stmt) -> bool:
    """Such as a docstring. Nothing may be put before some of these."""
    if isinstance(node, ast.Expr):
        return isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)
    if isinstance(node, ast.ImportFrom):
        return node.module == "__future__"
    return isinstance(node, ast.Global | ast.Nonlocal)


def first_line(node: ast.stmt) -> int:
    return min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])


def _own_lines(node: ast.stmt) -> range:
    last = node.end_lineno or node.lineno
    if isinstance(node, ast.Match):
        last = node.subject.end_lineno or node.lineno
    elif body := getattr(node, "body", None):
        last = max(node.lineno, first_line(body[0]) - 1)
    return range(first_line(node), last + 1)


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """It, and the code of the functions and classes that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)
