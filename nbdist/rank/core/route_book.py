"""Names each way through the user's code that leads to a collective, and tells the kernel of it."""

import functools
import os.path
import re
import zlib
from types import FrameType

from nbdist.protocol.routes import Guard, Place, RouteTaken
from nbdist.protocol.user_code import frame_at, is_plumbing, is_users
from nbdist.rank.core.context import Context
from nbdist.rank.introspect.guards import guards_of, trainer_stops

MOST_ROUTES = 2048
MOST_PLACES = 32

# The user's files, lines and functions, each with the library's function that it calls.
Path = tuple[tuple[str, int, str, str], ...]  # innermost first

_DECORATOR = re.compile(r"wrap|decorat|inner")


def path_to(frame: FrameType | None) -> Path:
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


class RouteBook:
    """A collective carries only a number, since each is written to a file and sent."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._keys: dict[Path, int] = {}

    def key_of(self, path: Path) -> int:
        """The same on every machine, wherever its copy of the script is. 0 if it is not known."""
        if (key := self._keys.get(path)) is not None:
            return key
        if not path or len(self._keys) >= MOST_ROUTES:
            return 0
        portable = [(os.path.basename(file), *rest) for file, *rest in path]  # noqa: PTH119
        key = self._keys[path] = zlib.crc32(ascii(portable).encode()) or 1
        try:
            places = tuple(_place(*entry) for entry in reversed(path[-MOST_PLACES:]))
        except Exception as error:  # the call must still go out
            self._context.switch_off("Finding where the ranks' paths part", error)
        else:
            self._context.emit(RouteTaken(key, places))
        return key


def _place(file: str, line: int, function: str, callee: str) -> Place:
    where, guards = frame_at(file, line, function), guards_of(file, line)
    if callee == "generate":
        guards += (Guard("generate", where, "data"),)
    elif callee in ("train", "fit"):
        guards += trainer_stops(file)
    return Place(where, callee, guards)
