"""Undoes what a cell changes in place: an EMA, a list of losses, a meter, a function's counter.

It follows the names in the cell into containers, the user's own objects and functions, and
objects that have a `state_dict`. What it finds and cannot undo, it reports.
"""

import argparse
import dis
import io
import random
import sys
from collections import deque
from collections.abc import Iterator, MutableMapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import islice
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.utils.data import DataLoader

from nbdist.protocol.user_code import is_users
from nbdist.rank.trials.preserving import Copies

MOST_OBJECTS = 100_000  # for each variable; more than that is a dataset

_ATOMS = (type(None), bool, int, float, complex, str, bytes, range)
_TORCHS_OWN = frozenset(vars(torch.nn.Module()))  # `preserved` looks after those
_NAMING = ("LOAD_NAME", "LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL")
_UNSET = object()


@contextmanager
def variables_preserved(code: str, namespace: dict[str, Any], copies: Copies) -> Iterator[None]:
    with ExitStack() as undo:
        keeper = _Keeper(undo, copies)
        for name in _names_in(compile(code, "<cell>", "exec")):
            if name in namespace:
                keeper.keep_all(name, namespace[name])
        yield


class _Keeper:
    def __init__(self, undo: ExitStack, copies: Copies) -> None:
        self._undo, self._copies = undo, copies
        self._seen: dict[int, Any] = {}  # it holds them, so that no id is used again

    def keep_all(self, name: str, variable: Any) -> None:
        queue, left = deque([(name, variable)]), MOST_OBJECTS
        while queue:
            path, value = queue.popleft()
            if isinstance(value, _ATOMS) or id(value) in self._seen:
                continue
            self._seen[id(value)] = value
            parts = list(islice(self._keep(path, value), left + 1))
            if len(parts) > left:
                self._copies.report(f"part of `{name}`, which holds too many objects")
            queue.extend(parts[:left])
            left = max(0, left - len(parts))

    def _keep(self, path: str, value: Any) -> Iterator[tuple[str, Any]]:
        """Arrange for the object itself to be put back, and yield those that it holds."""
        numpy = sys.modules.get("numpy")
        if isinstance(value, torch.Tensor):
            self._undo.callback(self._copies.keep_tensor(value, f"`{path}`"))
        elif numpy and isinstance(value, numpy.ndarray):
            self._undo.callback(self._copies.keep_array(value, f"`{path}`"))
        elif numpy and isinstance(value, numpy.random.Generator):
            self._undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
        elif type(value) is random.Random:
            self._undo.callback(value.setstate, value.getstate())
        elif isinstance(value, io.IOBase):
            self._copies.report(f"`{path}` is a file, which the trials may read or write")
        elif isinstance(value, FunctionType):
            yield from self._keep_function(value)
        elif isinstance(value, MethodType):
            yield from ((path, value.__self__), (path, value.__func__))
        elif isinstance(value, partial):
            yield from ((path, value.func), (path, value.args), (path, value.keywords))
        elif isinstance(value, type):
            yield from self._keep_class(value)
        elif isinstance(value, ModuleType):
            if is_users(vars(value).get("__file__") or "<built in>"):
                own = {name: item for name, item in vars(value).items() if name[:2] != "__"}
                self._undo.callback(vars(value).update, own)
                yield from ((f"{path}.{name}", item) for name, item in own.items())
        elif isinstance(value, Iterator) and not _is_users_class(type(value)):
            self._copies.report(f"`{path}` is an iterator, so what the trials take from it is gone")
        else:
            yield from self._keep_items(path, value)
            if _holds_state(value):
                yield from self._keep_attributes(path, value)

    def _keep_items(self, path: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, dict):
            self._undo.callback(_restore_entries, value, dict(value))
            yield from ((path, item) for item in value.values())
        elif isinstance(value, list | deque | set):
            self._undo.callback(_restore_items, value, list(value))
        if isinstance(value, list | deque | set | tuple):
            yield from ((path, item) for item in value)

    def _keep_attributes(self, path: str, value: Any) -> Iterator[tuple[str, Any]]:
        self._undo.callback(_restore_attributes, value, attributes := _attributes(value))
        yield from ((f"{path}.{name}", item) for name, item in attributes.items())
        yield path, type(value)
        if isinstance(value, torch.nn.Module):
            yield from ((path, child) for child in value._modules.values())

    def _keep_class(self, kind: type) -> Iterator[tuple[str, Any]]:
        for base in filter(_is_users_class, kind.__mro__):
            for name, item in list(vars(base).items()):
                if isinstance(item, int | float | torch.Tensor):
                    self._undo.callback(_restore_class_attribute, base, name, item)
                if isinstance(item, FunctionType) or not name.startswith("_"):
                    yield f"{base.__name__}.{name}", getattr(item, "__func__", item)

    def _keep_function(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        code = function.__code__
        if wrapped := getattr(function, "__wrapped__", None):  # as under `torch.no_grad()`
            yield code.co_name, wrapped
        if not is_users(code.co_filename):
            return
        for name in _names_in(code):
            value = function.__globals__.get(name, _UNSET)
            self._undo.callback(_restore_entry, function.__globals__, name, value)
            yield name, value
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it has no value yet
                self._undo.callback(CellType.__setattr__, cell, "cell_contents", cell.cell_contents)
                yield name, cell.cell_contents
        yield code.co_name, function.__defaults__


def _names_in(code: CodeType) -> list[str]:
    names = [step.argval for step in dis.get_instructions(code) if step.opname in _NAMING]
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            names += _names_in(inner)
    return list(dict.fromkeys(names))


def _holds_state(value: Any) -> bool:
    """A library's other objects may have threads and workers, which must not be contradicted."""
    if isinstance(value, DataLoader | torch.optim.Optimizer):
        return False
    if isinstance(value, SimpleNamespace | argparse.Namespace) or _is_users_class(type(value)):
        return True
    return callable(getattr(type(value), "state_dict", None))


def _is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return kind.__module__ == "__main__" or is_users(
        getattr(module, "__file__", None) or "<built in>"
    )


def _attributes(value: Any) -> dict[str, Any]:
    found = dict(getattr(value, "__dict__", {}))
    for kind in filter(_is_users_class, type(value).__mro__):
        slots = vars(kind).get("__slots__", ())
        found |= {n: getattr(value, n) for n in slots if n[:2] != "__" and hasattr(value, n)}
    if not isinstance(value, torch.nn.Module):
        return found
    if all(kind.__module__.startswith("torch.") for kind in type(value).__mro__[:-1]):
        return {}  # such as DDP, which `wrappers` resets
    return {name: item for name, item in found.items() if name not in _TORCHS_OWN}


def _restore_attributes(value: Any, before: dict[str, Any]) -> None:
    now = _attributes(value)
    for name in now.keys() - before.keys():
        object.__delattr__(value, name)
    for name, item in before.items():
        if now.get(name, _UNSET) is not item:
            object.__setattr__(value, name, item)


def _restore_class_attribute(kind: type, name: str, item: Any) -> None:
    if vars(kind).get(name) is not item:
        setattr(kind, name, item)


def _restore_entries(table: dict[Any, Any], before: dict[Any, Any]) -> None:
    for key in [*before, *(table.keys() - before.keys())]:
        _restore_entry(table, key, before.get(key, _UNSET))


def _restore_entry(table: MutableMapping[Any, Any], key: Any, item: Any) -> None:
    """What has not changed is not touched: it may be immutable, or in another thread's use."""
    if table.get(key, _UNSET) is item:
        return
    if item is _UNSET:
        del table[key]
    else:
        table[key] = item


def _restore_items(items: list[Any] | deque[Any] | set[Any], before: list[Any]) -> None:
    if list(map(id, items)) == list(map(id, before)):
        return
    items.clear()
    if isinstance(items, set):
        items.update(before)
    else:
        items.extend(before)
