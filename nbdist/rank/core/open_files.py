"""Closes the files that a script has left for the interpreter to close."""

import contextlib
import ctypes
import gc
import io
import os
import stat
import types
from collections import deque
from typing import Any

from nbdist.protocol.user_code import is_users

MOST_VISITED = 200  # objects, in the search for one owner's files

_LEAD_EVERYWHERE = (type, types.ModuleType, types.FunctionType, types.FrameType)


def close_files(own_folder: str) -> None:
    """Run the finalizers of what holds a file, the outermost first, and the user's own.

    A gzip or zip file is whole only after that. All other objects stay as they are, for cells.
    """
    objects = gc.get_objects()
    kinds = {id(kind): kind for kind in map(type, objects)}  # a metaclass may forbid hashing
    with_finalizer = {key for key, kind in kinds.items() if _finalizer_of(kind)}
    candidates = [item for item in objects if id(type(item)) in with_finalizer]
    files = {id(item) for item in candidates if _is_users_file(item, own_folder)}
    owners = []
    for item in candidates:
        held = _held_by(item) if files else {}
        distances = [distance for key, distance in held.items() if key in files]
        if distances or _is_users(_finalizer_of(type(item))):
            # Objects in a cycle hold as much as each other. The one nearest the file closes it.
            owners.append(((-len(held), min(distances, default=0)), item))
    for _, item in sorted(owners, key=lambda owner: owner[0]):
        ctypes.pythonapi.PyObject_CallFinalizer(ctypes.py_object(item))
    for item in candidates:  # such as pipes
        if type(item) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError, RuntimeError):
                item.flush()
    ctypes.CDLL(None).fflush(None)


def _finalizer_of(kind: type) -> Any:
    """Not with getattr, which would run the code of lazy modules' and proxies' metaclasses."""
    return next((vars(base)["__del__"] for base in kind.__mro__ if "__del__" in vars(base)), None)


def _is_users(function: Any) -> bool:
    return isinstance(function, types.FunctionType) and is_users(function.__code__.co_filename)


def _is_users_file(item: Any, own_folder: str) -> bool:
    if not issubclass(type(item), io.FileIO):
        return False
    try:
        on_disk = item.writable() and stat.S_ISREG(os.fstat(item.fileno()).st_mode)
    except (OSError, ValueError):
        return False
    return on_disk and not str(getattr(item, "name", "")).startswith(own_folder)


def _held_by(owner: Any) -> dict[int, int]:
    """The ids of the objects that it leads to, each with the number of references on the way."""
    held, pending = {id(owner): 0}, deque([owner])
    while pending and len(held) < MOST_VISITED:
        item = pending.popleft()
        for inner in gc.get_referents(item)[:MOST_VISITED]:
            plain = not gc.is_tracked(inner) or issubclass(type(inner), _LEAD_EVERYWHERE)
            if not plain and id(inner) not in held:
                held[id(inner)] = held[id(item)] + 1
                pending.append(inner)
    return held
