"""Ties a process's lifetime to its parent or children. Does nothing outside Linux."""

import ctypes
import signal
import sys

_SET_PARENT_DEATH_SIGNAL = 1
_SET_CHILD_SUBREAPER = 36


def _prctl(option: int, value: int) -> bool:
    if sys.platform != "linux":
        return False
    arguments = map(ctypes.c_ulong, (value, 0, 0, 0))
    return bool(ctypes.CDLL(None).prctl(option, *arguments) == 0)


def die_with_parent() -> None:
    """Works even while native code holds the GIL, when no thread of ours could act."""
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def adopt_orphans() -> bool:
    """Become the parent of any descendant whose own parent ends."""
    return _prctl(_SET_CHILD_SUBREAPER, 1)
