"""Sends functions, classes and values of the notebook to the ranks."""

import io
import linecache
import marshal
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from nbdist.common.units import size
from nbdist.errors import NbdistError
from nbdist.launching.spec import LaunchSpec
from nbdist.protocol import framing
from nbdist.protocol.program import Pickled, Program

LARGEST = 200 * 2**20


def with_function(spec: LaunchSpec, function: Callable[..., Any], args: Any) -> LaunchSpec:
    if not isinstance(args, tuple | list):
        raise NbdistError("args must be a tuple, as in args=(config,).")
    name = getattr(function, "__name__", type(function).__name__)
    named = {name: function} | {f"args[{index}]": value for index, value in enumerate(args)}
    pickled = dumps((function, tuple(args)), named)
    return replace(spec, program=Program("function", name), call=(function, args), pickled=pickled)


def redefined(spec: LaunchSpec) -> LaunchSpec:
    """With the function, and the variables that it uses, as they are now."""
    if spec.call is None:
        return spec
    function, args = spec.call
    if isinstance(function, FunctionType) and function.__qualname__ == function.__name__:
        latest = function.__globals__.get(function.__name__)
        if callable(latest):
            function = latest
    return with_function(spec, function, args)


def cell_of(spec: LaunchSpec) -> str | None:
    """What the ranks call the cell that defines the launched function."""
    code = spec.call and getattr(spec.call[0], "__code__", None)
    return _name_of_cell(code.co_filename) if code else None


def dumps(value: object, named: Mapping[str, object]) -> bytes:
    """`named` has the parts of `value`, so that one which cannot be sent can be named."""
    try:
        data, sources = _pickle(value)
    except Exception as error:  # any object's own __reduce__ may raise anything
        path, culprit = _culprit(named, set(), lambda part: _size(part) is None) or ([], value)
        raise NbdistError(
            f"{', which uses '.join(path) or 'The value'}, a {type(culprit).__name__}, cannot be "
            f"sent to the ranks ({error}): create it on the ranks instead."
        ) from None
    if len(data) > LARGEST:
        path, _ = _culprit(named, set(), lambda part: (_size(part) or 0) > len(data) / 2) or ([], 0)
        raise NbdistError(
            f"{', which uses '.join(path) or 'The value'} is too large to send: {size(len(data))} "
            f"in all, and the limit is {size(LARGEST)}. Load it on the ranks instead."
        )
    return framing.encode(
        Pickled(data, sources, tuple(filter(None, sys.path)), sys.version_info[:2])
    )


class _Pickler(cloudpickle.Pickler):
    """Also collects the source of the cells, and names their code as the notebook shows them."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=4)
        self.sources: dict[str, str] = {}

    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, CodeType):
            return super().reducer_override(value)
        file = value.co_filename
        if name := _name_of_cell(file):
            self.sources[name] = "".join(linecache.getlines(file))
            value = _renamed(value, name)
        return marshal.loads, (marshal.dumps(value),)  # cloudpickle would drop the file's name


def _renamed(code: CodeType, file: str) -> CodeType:
    constants = [_renamed(c, file) if isinstance(c, CodeType) else c for c in code.co_consts]
    return code.replace(co_filename=file, co_consts=tuple(constants))


def _name_of_cell(file: str) -> str | None:
    ipython = sys.modules.get("IPython")
    shell = ipython and ipython.get_ipython()
    if shell and (number := getattr(shell.compile, "_filename_map", {}).get(file)):
        return f"<cell In[{number}]>"
    if not Path(file).is_file() and linecache.getlines(file):
        return f"<cell {Path(file).stem.strip('<>')}>"
    return None


def _pickle(value: object) -> tuple[bytes, dict[str, str]]:
    pickler = _Pickler(file := io.BytesIO())
    pickler.dump(value)
    return file.getvalue(), pickler.sources


def _size(value: object) -> int | None:
    try:
        return len(_pickle(value)[0])
    except Exception:
        return None


def _culprit(
    named: Mapping[str, object], seen: set[int], at_fault: Callable[[object], bool]
) -> tuple[list[str], object] | None:
    """The innermost value that is at fault, and the names that lead to it."""
    for name, value in named.items():
        if id(value) not in seen and at_fault(value):
            seen.add(id(value))
            path, culprit = _culprit(dict(_used_by(value)), seen, at_fault) or ([], value)
            return [f"`{name}`", *path], culprit
    return None


def _used_by(value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, FunctionType):
        for name in _names_in(value.__code__):
            if name in value.__globals__:
                yield name, value.__globals__[name]
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        yield from ((name, cell.cell_contents) for name, cell in cells)
    elif isinstance(value, dict):
        yield from ((f"[{key!r}]", item) for key, item in value.items())
    else:
        attributes = getattr(value, "__dict__", {}).items()
        yield from ((name, item) for name, item in attributes if not name.startswith("__"))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
