"""What the source of a frame's line says, and which live objects it names."""

import ast
import contextlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from types import FrameType, ModuleType
from typing import Any

from nbdist.rank.introspect.paused_frame import forget_later
from nbdist.rank.introspect.syntax import around

_UNKNOWN = object()


def variables(frame: FrameType) -> Mapping[str, Any]:
    forget_later(frame)
    return frame.f_locals


def header(statement: ast.stmt) -> list[ast.AST]:
    """The parts of a statement that are not its blocks."""
    parts = ast.iter_child_nodes(statement)
    return [part for part in parts if not isinstance(part, ast.stmt | ast.ExceptHandler)]


def enclosing_contexts(file: str, line: int) -> list[str]:
    blocks = (node for node in around(file, line) if isinstance(node, ast.With))
    return [ast.unparse(item.context_expr) for block in blocks for item in block.items]


def named_on_line(frame: FrameType, line: int) -> dict[str, Any]:
    innermost = around(frame.f_code.co_filename, line)[:1]
    return named_in(frame, *(part for statement in innermost for part in header(statement)))


def named_in(frame: FrameType, *trees: ast.AST) -> dict[str, Any]:
    """The value of each name, attribute and item that is read. Nothing of the user's is called."""
    scope = {**frame.f_globals, **variables(frame)}
    nodes = [node for tree in trees for node in _in_order(tree)]
    read = (node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Load))
    values = ((node, _value(node, scope)) for node in read)
    return {ast.unparse(node): value for node, value in values if value is not _UNKNOWN}


def _in_order(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    for child in ast.iter_child_nodes(node):
        yield from _in_order(child)


def _value(node: ast.AST, scope: Mapping[str, Any]) -> Any:
    with contextlib.suppress(Exception):
        match node:
            case ast.Name(name):
                return scope[name]
            case ast.Attribute(owner, name):
                return _attribute(_value(owner, scope), name)
            case ast.Subscript(owner, key):
                if isinstance(key, ast.Name):
                    index = scope[key.id]
                else:
                    index = ast.literal_eval(key)
                return _item(_value(owner, scope), index)
    return _UNKNOWN


def _attribute(owner: Any, name: str) -> Any:
    if is_module(owner) or isinstance(owner, ModuleType | Mapping):
        return getattr(owner, name)
    if owner is _UNKNOWN:
        return _UNKNOWN
    return inspect.getattr_static(owner, name)


def _item(owner: Any, index: object) -> Any:
    if isinstance(owner, Mapping):
        if index in owner:  # reading a missing key would add it to a defaultdict
            return owner[index]
        return _UNKNOWN
    if is_module(owner) or type(owner) in (list, tuple):
        return owner[index]
    return _UNKNOWN


def is_module(value: object) -> bool:
    """A torch module whose constructor has got far enough for it to be asked about itself."""
    base = getattr(sys.modules.get("torch.nn"), "Module", ())
    return issubclass(type(value), base) and "_modules" in vars(value)
