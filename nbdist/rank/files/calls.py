"""Python's calls on files, and what each does to which path.

They are wrapped, although most raise audit events. An audit hook would also run for each `id()`,
and so for each tensor that an optimizer looks up, and it hears neither checks nor results.
"""

import builtins
import functools
import glob
import io
import os
import pathlib
import shutil
from collections.abc import Callable
from typing import Any, NamedTuple

from nbdist.protocol.files import Action
from nbdist.rank.core.patching import wrap


class Use(NamedTuple):
    action: Action
    path: Any  # as the script gave it, so it may be a descriptor or a buffer
    tolerant: bool = False
    pattern: str = ""
    exclusive: bool = False  # it fails if the path exists, which makes a lock


Describe = Callable[..., list[Use]]  # takes the arguments of the call that it describes
Around = Callable[..., Any]  # takes a `Describe`, the call and its arguments


def _open(file: Any, mode: str = "r", *_: Any, **__: Any) -> list[Use]:
    if "w" in mode:
        return [Use("write", file)]
    if set(mode) & set("ax+"):
        return [Use("append", file, exclusive="x" in mode)]
    return [Use("read", file)]


def _open_descriptor(path: Any, flags: int, mode: int = 0) -> list[Use]:
    if flags & os.O_TRUNC:
        return [Use("write", path)]
    if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
        return [Use("append", path, exclusive=bool(flags & os.O_EXCL))]
    return []  # most often a folder, to sync it


def _stat(path: Any, *, follow_symlinks: bool = True) -> list[Use]:
    return [Use("check", path)]


def _list(path: Any = ".") -> list[Use]:
    return [Use("list", path)]


def _glob(pathname: Any, *, root_dir: Any = None, **_: Any) -> list[Use]:
    pattern = pathlib.Path(root_dir or "", pathname).absolute()
    folder = next((up for up in pattern.parents if not glob.has_magic(str(up))), pattern)
    return [Use("list", folder, pattern=os.path.normpath(pattern))]


def _glob_in(folder: Any, pattern: Any, **_: Any) -> list[Use]:
    return _glob(pattern, root_dir=folder)


def _glob_below(folder: Any, pattern: Any, **_: Any) -> list[Use]:
    return _glob(f"**/{pattern}", root_dir=folder)


def _mkdir(path: Any, mode: int = 0, parents: bool = False, exist_ok: bool = False) -> list[Use]:
    return [Use("mkdir", path, exist_ok)]


def _makedirs(name: Any, mode: int = 0, exist_ok: bool = False) -> list[Use]:
    return [Use("mkdir", name, exist_ok)]


def _unlink(path: Any, missing_ok: bool = False) -> list[Use]:
    return [Use("delete", path, missing_ok)]


def _rmtree(path: Any, ignore_errors: bool = False, onerror: Any = None, **more: Any) -> list[Use]:
    return [Use("delete", path, bool(ignore_errors or onerror or more.get("onexc")))]


def _rename(src: Any, dst: Any) -> list[Use]:
    return [Use("delete", src), Use("publish", dst)]


def _symlink(src: Any, dst: Any, target_is_directory: bool = False) -> list[Use]:
    return [Use("mkdir", dst)]  # it too fails if the name is taken


# A call whose arguments do not fit its description, such as one with `dir_fd`, is not recorded.
_NATIVE: dict[str, Describe] = {
    "open": _open_descriptor,
    "stat": _stat,
    "listdir": _list,
    "scandir": _list,
    "mkdir": _mkdir,
    "remove": _unlink,
    "unlink": _unlink,
    "rmdir": _unlink,
    "rename": _rename,
    "replace": _rename,
    "symlink": _symlink,
}
# Each counts as one access, whatever calls it makes.
_COMPOUND: tuple[tuple[Any, str, Describe], ...] = (
    (os, "makedirs", _makedirs),
    (shutil, "rmtree", _rmtree),
    (glob, "iglob", _glob),
    (pathlib, "Path.glob", _glob_in),
    (pathlib, "Path.rglob", _glob_below),
    (pathlib, "Path.mkdir", _mkdir),
    (pathlib, "Path.unlink", _unlink),
)


class _Builtin:
    """Stands in for a native function: unlike a Python one, it never becomes a method."""

    def __init__(self, original: Any, module: str, around: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self.__module__, self._name = module, original.__name__
        self._call = functools.partial(around, original)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> str:
        return str(self._name)


def wrap_file_calls(around: Around) -> None:
    opener = _Builtin(io.open, "io", functools.partial(around, _open))
    builtins.open = io.open = opener
    abilities = (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks)
    for name, describe in _NATIVE.items():
        original = getattr(os, name)
        wrapper = _Builtin(original, "os", functools.partial(around, describe))
        setattr(os, name, wrapper)
        for able in abilities:
            if original in able:
                able.add(wrapper)
    for module, path, describe in _COMPOUND:
        wrap(module, path, functools.partial(around, describe))
    if accessor := getattr(pathlib, "_normal_accessor", None):  # Python 3.10 binds them early
        for name in _NATIVE.keys() & set(dir(accessor)) - {"open", "symlink"}:
            setattr(accessor, name, getattr(os, name))
        accessor.open = opener
