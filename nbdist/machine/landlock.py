"""Landlock, with which a process gives up writing files, for itself and all that it starts."""

import os
import struct
from collections.abc import Iterable

from nbdist.machine.syscalls import call

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture
_ASK_VERSION = 1
_PATH_BENEATH = 1
_SET_NO_NEW_PRIVILEGES = 38

_WRITE = 1 << 1
_REMOVE_AND_MAKE = sum(1 << bit for bit in range(4, 13))  # each kind of file has a bit
_MOVE = 1 << 13
_TRUNCATE = 1 << 14
_RIGHTS_BY_VERSION = {1: _WRITE | _REMOVE_AND_MAKE, 2: _MOVE, 3: _TRUNCATE}


def version() -> int:
    """0 if the kernel has no Landlock, or forbids it."""
    try:
        return call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)
    except OSError:
        return 0


def write_only_in(folders: Iterable[str]) -> None:
    known = version()
    rights = sum(bits for since, bits in _RIGHTS_BY_VERSION.items() if since <= known)
    ruleset = call("syscall", _CREATE_RULESET, struct.pack("Q", rights), 8, 0)
    for folder in filter(os.path.isdir, folders):
        fd = os.open(folder, os.O_PATH)
        call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, fd), 0)
        os.close(fd)
    call("prctl", _SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
