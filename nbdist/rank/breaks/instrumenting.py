"""Line events from only the functions that hold a breakpoint, on Python 3.10 and 3.11.

A trace function would slow the whole thread. So such a function is compiled again from its source,
with a call of ours before each statement, and gets its own code back when the breakpoint goes.
"""

import ast
import builtins
import ctypes
import gc
import importlib.machinery
import linecache
import os
import sys
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType, GeneratorType
from typing import Any, TypeVar

from nbdist.machine.parsing import parse_python
from nbdist.machine.source_lines import Function, canonical, codes_in, first_line, is_inert
from nbdist.rank.breaks.running_frames import switch_callers_code
from nbdist.rank.breaks.statements import Lines, lines_in
from nbdist.rank.core.patching import wrap
from nbdist.rank.introspect.frames import outwards

Node = TypeVar("Node", bound=ast.AST)

HOOK = "__nbdist_line__"


class InstrumentedLines:
    def __init__(self, on_line: Callable[[FrameType], None], tell: Callable[[str], None]) -> None:
        self._on_line, self._tell = on_line, tell
        self._lines: Lines = {}
        self._files: set[str] = set()  # those that have ever had a breakpoint
        # By id, since equal code may be in several files. Each keeps the other's keys alive.
        self._instrumented: dict[int, CodeType] = {}
        self._originals: dict[int, CodeType] = {}
        self._generators: list[FrameType] = []  # suspended, and without our calls

    def watch(self, lines: Lines) -> None:
        if lines and not self._files:
            setattr(builtins, HOOK, _hook_for(self._on_line))
            wrap(importlib.machinery, "SourceFileLoader.get_code", self._load)
        self._lines, self._generators = lines, []
        self._files.update(lines)
        if not self._files:
            return
        gc.unfreeze()  # or the libraries that a warm rank was forked with would not be listed
        for item in gc.get_objects():
            if type(item) is FunctionType:
                if (code := self.prepare(item.__code__)) is not item.__code__:
                    item.__code__ = code
            elif type(item) is GeneratorType and self._is_missed(item.gi_code) and item.gi_frame:
                self._generators.append(item.gi_frame)
        for innermost in sys._current_frames().values():
            for frame in outwards(innermost):
                self._prepare_definitions(frame.f_code)

    def missed_frames(self, innermost: FrameType | None) -> list[FrameType]:
        """Those that hold a breakpoint and were running before it was set. They need a trace."""
        running = [frame for frame in outwards(innermost) if self._is_missed(frame.f_code)]
        return running + self._generators

    def catch_caller(self, callee: FrameType) -> bool:
        """Give a frame that was missed our calls after all, if this call of its allows that."""
        caller = callee.f_back
        if caller is None or not self._is_missed(caller.f_code):
            return False
        return switch_callers_code(callee, self.prepare(caller.f_code))

    def _is_missed(self, code: CodeType) -> bool:
        return id(code) not in self._originals and bool(lines_in(code, self._lines))

    def _load(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        code = call(*args, **kwargs)
        return code and self.prepare(code)

    def prepare(self, code: CodeType) -> CodeType:
        """The code to run in its place."""
        if canonical(code.co_filename) not in self._files:
            return code
        code = self._originals.get(id(code), code)
        if lines_in(code, self._lines):
            code = self._instrumented.get(id(code)) or self._instrument(code)
        self._prepare_definitions(code)
        return code

    def _prepare_definitions(self, code: CodeType) -> None:
        """For the functions that it has yet to define."""
        for index, inner in enumerate(code.co_consts):
            if isinstance(inner, CodeType) and (wanted := self.prepare(inner)) is not inner:
                _replace_constant(code, index, wanted)

    def _instrument(self, code: CodeType) -> CodeType:
        instrumented = _with_calls(code)
        if instrumented is None:
            self._tell(
                f"{os.path.basename(code.co_filename)} has changed since it was "  # noqa: PTH119
                "loaded, so its breakpoints wait for %dist_restart."
            )
            instrumented = code
        self._instrumented[id(code)], self._originals[id(instrumented)] = instrumented, code
        return instrumented


def _hook_for(on_line: Callable[[FrameType], None]) -> Callable[[], None]:
    def hook() -> None:
        torch = sys.modules.get("torch")
        if not (hasattr(torch, "compiler") and torch.compiler.is_dynamo_compiling()):  # type: ignore[union-attr]
            on_line(sys._getframe(1))

    # torch.compile would break its graph at a call into our files. This it reads, and leaves out.
    hook.__code__ = hook.__code__.replace(co_filename="<nbdist breakpoint>")
    return hook


def _replace_constant(code: CodeType, index: int, value: CodeType) -> None:
    """In place, because the code may be running. The old value's reference is not given back."""
    size = ctypes.sizeof(ctypes.c_void_p)
    slot = ctypes.c_void_p.from_address(id(code.co_consts) + tuple.__basicsize__ + index * size)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    slot.value = id(value)


def _with_calls(code: CodeType) -> CodeType | None:
    """None if the source is no longer what this code was compiled from."""
    file = code.co_filename
    tree = parse_python("".join(linecache.getlines(file)))
    plain = _counterpart(code, tree)
    # A notebook compiles a cell piece by piece, into other instructions. Nobody edits that source.
    if plain is None or (_essence(plain) != _essence(code) and not file.startswith("<")):
        return None
    key = _key(code)
    scope: Any = tree
    for node in ast.walk(tree):
        if isinstance(node, Function | ast.ClassDef) and (node.name, first_line(node)) == key:
            scope = node
    scope.body = _add_calls(scope.body, None)
    return _counterpart(code, tree)


def _counterpart(code: CodeType, tree: ast.Module) -> CodeType | None:
    module = compile(tree, code.co_filename, "exec", dont_inherit=True)
    if code.co_name == "<module>":
        return module
    return next((other for other in codes_in(module) if _key(other) == _key(code)), None)


def _key(code: CodeType) -> tuple[str, int]:
    return code.co_name, code.co_firstlineno


def _essence(code: CodeType) -> tuple[object, ...]:
    constants = [constant for constant in code.co_consts if not isinstance(constant, CodeType)]
    return code.co_code, code.co_names, code.co_varnames, constants, list(code.co_lines())


def _add_calls(block: list[ast.stmt], loop: ast.stmt | None) -> list[ast.stmt]:
    """`loop` is the `for` to whose line a `continue` goes back."""
    changed: list[ast.stmt] = []
    for statement in block:
        if isinstance(statement, ast.While):
            either = ast.BoolOp(ast.Or(), [_call(statement).value, statement.test])
            statement.test = _placed(either, statement)
        elif not is_inert(statement):
            changed.append(_call(statement))
        if isinstance(statement, ast.Continue) and loop is not None:
            changed.append(_call(loop))
        if not isinstance(statement, Function | ast.ClassDef):
            _add_calls_within(statement, loop)
        changed.append(statement)
    return changed


def _add_calls_within(node: Any, loop: ast.stmt | None) -> None:
    for clause in (*getattr(node, "handlers", ()), *getattr(node, "cases", ())):
        _add_calls_within(clause, loop)
    for name in ("orelse", "finalbody"):
        if hasattr(node, name):
            setattr(node, name, _add_calls(getattr(node, name), loop))
    if isinstance(node, ast.For | ast.AsyncFor):
        node.body = [*_add_calls(node.body, node), _call(node)]
    elif isinstance(node, ast.While):
        node.body = _add_calls(node.body, None)
    elif hasattr(node, "body"):
        node.body = _add_calls(node.body, loop)


def _call(statement: ast.stmt) -> ast.Expr:
    name = _placed(ast.Name(HOOK, ast.Load()), statement)
    return _placed(ast.Expr(_placed(ast.Call(name, [], []), statement)), statement)


def _placed(node: Node, statement: ast.stmt) -> Node:
    line, column = statement.lineno, statement.col_offset
    vars(node).update(lineno=line, end_lineno=line, col_offset=column, end_col_offset=column)
    return node
