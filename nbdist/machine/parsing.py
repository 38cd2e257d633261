"""Parses Python source, on any thread."""

import ast
import gc
import threading

_lock = threading.RLock()


def parse_python(source: str | bytes, file: str = "<unknown>") -> ast.Module:
    """In Python 3.11, `ast.parse` raises SystemError if another thread parses meanwhile.

    Only a garbage collection can let another thread run in the middle of it.
    """
    with _lock:
        collecting = gc.isenabled()
        gc.disable()
        try:
            return ast.parse(source, file)
        finally:
            if collecting:
                gc.enable()
