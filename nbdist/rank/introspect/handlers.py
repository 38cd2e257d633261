"""Whether the user's source is ready for a collective that times out."""

import ast
import re
from collections.abc import Iterator, Sequence
from typing import Literal

from nbdist.rank.introspect.syntax import around, statements

# Which timeout the script catches: the call's own, or one that it gives to `work.wait`.
Caught = Literal["call", "wait"]

MOST_LINES = 25  # a handler around more code is a last resort, and is not meant for this call

_TORCHS_ERROR = re.compile(r"\b(RuntimeError|Dist\w*Error)\b")
_ANY_ERROR = re.compile(r"\b(Base)?Exception\b")
_ENDS_THE_RUN = re.compile(r"raise\b|(sys\.|os\._)?exit\((?!0?\))")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def caught_timeout(path: Sequence[tuple[str, int]], asynchronous: bool) -> Caught | None:
    """`path` has the user's lines that led to the call, the innermost first."""
    (file, line), *callers = path
    caught = []
    if asynchronous:
        caught = [w for w in _later_waits(file, line) if _is_caught([(file, w.lineno), *callers])]
    if any(wait.args or wait.keywords for wait in caught):
        return "wait"
    if caught or _is_caught(path):
        return "call"
    return None


def _is_caught(path: Sequence[tuple[str, int]]) -> bool:
    covered, in_loop = 0, False
    for file, line in path:
        for statement in around(file, line):
            in_loop |= isinstance(statement, ast.For | ast.While)
            if isinstance(statement, _FUNCTIONS):
                covered += _body_length(statement)
                break
            for errors in _survived(statement, line):
                # `except Exception` around a loop gives up the rest of the loop.
                if _TORCHS_ERROR.search(errors) or (_ANY_ERROR.search(errors) and not in_loop):
                    return covered + _body_length(statement) <= MOST_LINES
    return False


def _body_length(statement: ast.stmt) -> int:
    body = getattr(statement, "body")  # noqa: B009 (only compound statements have one)
    return int(body[-1].end_lineno - body[0].lineno + 1)


def _survived(statement: ast.stmt, line: int) -> Iterator[str]:
    """The errors, as they are written, after which the statement lets the script go on."""
    if isinstance(statement, ast.With):
        contexts = (ast.unparse(item.context_expr) for item in statement.items)
        yield from (context for context in contexts if "suppress(" in context)
    elif isinstance(statement, ast.Try) and line <= (statement.body[-1].end_lineno or 0):
        for handler in filter(_goes_on, statement.handlers):
            yield ast.unparse(handler.type) if handler.type else "BaseException"


def _goes_on(handler: ast.ExceptHandler) -> bool:
    if "out of memory" in ast.unparse(handler):
        return False
    if any(isinstance(node, ast.Return | ast.Continue | ast.Break) for node in ast.walk(handler)):
        return True
    return not _ENDS_THE_RUN.match(ast.unparse(handler.body[-1]))


def _later_waits(file: str, line: int) -> Iterator[ast.Call]:
    """The calls of `wait` from this line to its function's end, and in what those lines call."""
    functions = [node for node in statements(file) if isinstance(node, _FUNCTIONS)]
    enclosing = [node for node in around(file, line) if isinstance(node, _FUNCTIONS)]
    if enclosing:
        scope = enclosing[0].body
    else:
        scope = [node for node in statements(file) if node.col_offset == 0]
    own = (node for node in scope if not isinstance(node, (*_FUNCTIONS, ast.ClassDef)))
    later = [call for node in own for call in _calls_in(node) if call.lineno >= line]
    called = {ast.unparse(call.func).rpartition(".")[2] for call in later}
    inner = [call for node in functions if node.name in called for call in _calls_in(node)]
    return (call for call in later + inner if getattr(call.func, "attr", None) == "wait")


def _calls_in(statement: ast.stmt) -> Iterator[ast.Call]:
    return (node for node in ast.walk(statement) if isinstance(node, ast.Call))
