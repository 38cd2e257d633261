"""The files that a process has open. Outside Linux, none are found."""

import contextlib
import os
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

_NOT_ON_DISK = ("/dev/", "/proc/", "/sys/")


class OpenFile(NamedTuple):
    path: str
    size: int
    modified: float
    appending: bool


def open_for_writing(pid: int, outside: Iterable[Path | str]) -> list[OpenFile]:
    ignored = (*_NOT_ON_DISK, *(f"{os.path.realpath(folder)}/" for folder in outside))
    found = []
    for descriptor, path in descriptors_of(pid).items():
        if not path.startswith("/") or path.startswith(ignored):
            continue
        with contextlib.suppress(OSError):  # it was closed meanwhile
            flags = _flags(pid, descriptor)
            if flags & (os.O_WRONLY | os.O_RDWR):
                status = Path(f"/proc/{pid}/fd/{descriptor}").stat()
                if stat.S_ISREG(status.st_mode) and status.st_nlink:
                    appending = bool(flags & os.O_APPEND)
                    found.append(OpenFile(path, status.st_size, status.st_mtime, appending))
    return found


def descriptors_of(pid: int) -> dict[str, str]:
    """What each refers to: a path, or a name such as `socket:[123]`."""
    targets = {}
    with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as entries:
        for entry in entries:
            with contextlib.suppress(OSError):
                targets[entry.name] = os.readlink(entry)  # noqa: PTH115 (this is in every restart)
    return targets


def _flags(pid: int, descriptor: str) -> int:
    words = Path(f"/proc/{pid}/fdinfo/{descriptor}").read_text().split()
    return int(words[words.index("flags:") + 1], 8)
