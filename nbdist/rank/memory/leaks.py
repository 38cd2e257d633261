"""Finds the variable in which tensors accumulate, and the user's line that adds to it."""

import ast
import functools
import linecache
import sys
from collections import Counter, deque
from collections.abc import Iterator
from itertools import islice
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from nbdist.machine.parsing import parse_python
from nbdist.protocol.records import Frame
from nbdist.protocol.user_code import frame_at, is_users
from nbdist.rank.introspect.frames import user_frames
from nbdist.rank.introspect.modules import loaded_files
from nbdist.rank.introspect.paused_frame import forget_later

MAX_FILES = 40
MAX_OBJECTS = 100_000
MAX_ITEMS = 100  # of a collection that no line adds to, such as a dataset

_ADDING = frozenset({"append", "appendleft", "extend", "add", "insert", "update", "setdefault"})
_OPAQUE = (str, bytes, int, float, type(None), ModuleType, FunctionType)


class LeakFinder(NamedTuple):
    """What hangs on each variable that some line adds to, by that line."""

    sizes: Counter[Frame]
    nodes: Counter[Frame]  # of autograd graphs


def measure_piles(frame: FrameType | None) -> LeakFinder:
    frames = list(user_frames(frame))
    lines = {name: line for file in _files(frames)[::-1] for name, line in _additions(file).items()}
    piles, seen = LeakFinder(Counter(), Counter()), set[tuple[Frame, Any]]()
    for line, tensor in _tensors(frames, lines) if lines else ():
        piles.sizes[line] += tensor.nbytes if tensor.layout is _torch().strided else 0
        pending = [tensor.grad_fn]
        while pending and len(seen) < MAX_OBJECTS:
            if (node := pending.pop()) is not None and (line, node) not in seen:
                seen.add((line, node))
                piles.nodes[line] += 1
                pending += [parent for parent, _ in node.next_functions]
    return piles


def _torch() -> Any:
    return sys.modules["torch"]


def _files(frames: list[FrameType]) -> list[str]:
    """The running ones first."""
    imported = loaded_files(list(sys.modules))
    files = [*(frame.f_code.co_filename for frame in frames), *filter(is_users, imported)]
    return list(dict.fromkeys(files))[:MAX_FILES]


@functools.cache
def _additions(file: str) -> dict[str, Frame]:
    try:
        tree = parse_python("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return {}
    found = [(node.lineno, name) for node in ast.walk(tree) for name in _added_to(node)]  # type: ignore[attr-defined]
    return {name: frame_at(file, line, "") for line, name in sorted(found)}


def _added_to(node: ast.AST) -> list[str]:
    match node:
        case ast.Call(func=ast.Attribute(value=target, attr=method)) if method in _ADDING:
            return _name_of(target)
        case ast.AugAssign(target=target) | ast.Assign(targets=[ast.Subscript() as target]):
            return _name_of(target)
        case ast.Assign(targets=[target], value=value):  # as in x = torch.cat([x, y])
            read = {name for part in ast.walk(value) for name in _name_of(part)}
            return [name for name in _name_of(target) if name in read]
    return []


def _name_of(node: ast.AST) -> list[str]:
    match node:
        case ast.Subscript(value=inner) | ast.Call(func=ast.Attribute(inner, "setdefault")):
            return _name_of(inner)
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return [name]
    return []


def _tensors(frames: list[FrameType], lines: dict[str, Frame]) -> Iterator[tuple[Frame, Any]]:
    """Breadth first from the frames' variables. A tensor counts for the last name on its way."""
    pending: deque[tuple[Frame | None, Any]] = deque()
    for frame in frames:
        variables = [*frame.f_globals.items(), *frame.f_locals.items()]
        pending += [(lines.get(name), value) for name, value in variables]
        forget_later(frame)
    seen: set[tuple[Frame | None, int]] = set()
    while pending and len(seen) < MAX_OBJECTS:
        line, value = pending.popleft()
        kind = type(value)
        if issubclass(kind, _OPAQUE) or (line, id(value)) in seen:
            continue
        seen.add((line, id(value)))
        if issubclass(kind, _torch().Tensor):
            if line:
                yield line, value
        elif issubclass(kind, type):
            pending += [(lines[name], item) for name, item in vars(value).items() if name in lines]
        elif (items := _items(value)) is not None:
            pending += [(line, item) for item in islice(items, MAX_OBJECTS if line else MAX_ITEMS)]
        elif kind.__dictoffset__:
            attributes = list(object.__getattribute__(value, "__dict__").items())
            pending += [(lines.get(name, line), item) for name, item in attributes]
            pending.append((None, kind))


def _items(value: Any) -> Iterator[Any] | None:
    """Through the built-in classes, so that none of the user's code runs."""
    if issubclass(type(value), dict):
        return iter(dict.values(value))
    bases: tuple[Any, ...] = (list, tuple, set, deque)
    return next((base.__iter__(value) for base in bases if issubclass(type(value), base)), None)
