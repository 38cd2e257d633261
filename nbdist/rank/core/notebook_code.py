"""Loads what the kernel has pickled. Nothing travels the other way as a pickle."""

import linecache
import pickle
import sys
from typing import Any

import msgspec

from nbdist.errors import NbdistError
from nbdist.protocol.program import Pickled


def loads(encoded: bytes) -> Any:
    pickled = msgspec.msgpack.decode(encoded, type=Pickled)
    if pickled.sources and pickled.python != sys.version_info[:2]:
        raise NbdistError(
            "A notebook's functions run only in its own version of Python, "
            f"{pickled.python[0]}.{pickled.python[1]}: put them in a module, or use %%dist_launch."
        )
    _show_sources(pickled)
    sys.path += [folder for folder in pickled.search_path if folder not in sys.path]
    return pickle.loads(pickled.data)


def load_sources(encoded: bytes) -> None:
    """Unlike the objects, which may import anything, these can be had before the script starts."""
    _show_sources(msgspec.msgpack.decode(encoded, type=Pickled))


def _show_sources(pickled: Pickled) -> None:
    for name, source in pickled.sources.items():
        linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
