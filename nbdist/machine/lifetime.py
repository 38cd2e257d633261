"""Ties a process's lifetime to its parent or children. Does nothing outside Linux."""

import signal

from nbdist.machine.syscalls import call

_SET_PARENT_DEATH_SIGNAL = 1
_SET_CHILD_SUBREAPER = 36


def _prctl(option: int, value: int) -> bool:
    try:
        call("prctl", option, value, 0, 0, 0)
    except OSError:
        return False
    return True


def die_with_parent() -> None:
    """Works even while native code holds the GIL, when no thread of ours could act."""
    _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def adopt_orphans() -> bool:
    """Become the parent of any descendant whose own parent ends."""
    return _prctl(_SET_CHILD_SUBREAPER, 1)
