"""From a stack to the way through the user's code, and to the library that made a collective."""

import functools
import os.path
import re
import zlib
from collections.abc import Sequence
from types import FrameType

from nbdist.protocol.records import Frame
from nbdist.protocol.routes import Guard, Place
from nbdist.protocol.user_code import frame_at, is_plumbing, is_users
from nbdist.rank.introspect.guards import guards_of, trainer_stops

# The user's files, lines and functions, each with the library's function that it calls.
Path = tuple[tuple[str, int, str, str], ...]  # innermost first

ORIGINS = {
    "/torch/autograd/": "backward",
    "/torch/nn/parallel/": "DDP",
    "/torch/distributed/utils.py": "DDP",
    "/torch/distributed/algorithms/join.py": "join()",
    "/torch/distributed/fsdp/": "FSDP",
    "/torch/nn/modules/_functions.py": "SyncBatchNorm",
}
_TRANSPARENT = (
    "/distributed_c10d.py",
    "/c10d_logger.py",
    "/torch/_ops.py",
    "/_contextlib.py",
    "/typing_extensions.py",
    "/warnings.py",
    "/_py_warnings.py",
)
_DECORATOR = re.compile(r"wrap|decorat|inner")


def path_to(frame: FrameType | None) -> Path:
    """Every collective pays for this, so a library's line numbers are not looked up."""
    path, callee = [], ""
    while frame is not None:
        code = frame.f_code
        if (whose := _owner(code.co_filename)) == "user":
            path.append((code.co_filename, frame.f_lineno, code.co_name, callee))
            callee = ""
        elif whose == "library" and callee != "generate" and not _is_decorator(code.co_name):
            callee = code.co_name
        frame = frame.f_back
    return tuple(path)


def path_through(frames: Sequence[Frame]) -> Path:
    """The same for the stack of another process."""
    path, callee = [], ""
    for frame in reversed(frames):
        if (whose := _owner(frame.file)) == "user":
            path.append((frame.file, frame.line, frame.function, callee))
            callee = ""
        elif whose == "library" and callee != "generate" and not _is_decorator(frame.function):
            callee = frame.function
    return tuple(path)


@functools.cache
def _owner(file: str) -> str:
    if is_users(file):
        return "user"
    if is_plumbing(file) or file.endswith("/contextlib.py"):
        return "plumbing"
    return "library"


@functools.cache
def _is_decorator(function: str) -> bool:
    return bool(_DECORATOR.match(function.lstrip("_")))


def key_of(path: Path) -> int:
    """The same on every machine, wherever its copy of the script is."""
    portable = [(os.path.basename(file), *rest) for file, *rest in path]  # noqa: PTH119
    return zlib.crc32(ascii(portable).encode()) or 1


def place_at(file: str, line: int, function: str, callee: str) -> Place:
    where, guards = frame_at(file, line, function), guards_of(file, line)
    if callee == "generate":
        guards += (Guard("generate", where, "data"),)
    elif callee in ("train", "fit"):
        guards += trainer_stops(file)
    return Place(where, callee, guards)


@functools.cache
def library_of(file: str) -> str | None:
    """None for the files that every call passes through, and "" for the user's own."""
    if is_plumbing(file) or file.endswith(_TRANSPARENT):
        return None
    if is_users(file):
        return ""
    known = next((name for part, name in ORIGINS.items() if part in file), None)
    return known or file.rpartition("-packages/")[2].partition("/")[0]
