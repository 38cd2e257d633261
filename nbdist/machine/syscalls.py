"""Linux's system calls that Python does not wrap."""

import ctypes
import errno
import os
import sys

_libc = ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: object) -> int:
    """Call a function of the C library, and raise its error as `OSError`."""
    if sys.platform != "linux":
        raise OSError(errno.ENOSYS, "this is not Linux")
    words = (ctypes.c_long(word) if isinstance(word, int) else word for word in arguments)
    result: int = getattr(_libc, function)(*words)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result
