"""What an out-of-memory error says in its own words."""

import re
from typing import Literal, NamedTuple

from nbdist.protocol.records import Error

Refuser = Literal["counter", "allocator", "driver", "host"]

_UNITS = {"bytes": 1, "B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40, "PiB": 2**50}
_AMOUNT = rf"(\d+(?:\.\d*)?) ({'|'.join(_UNITS)})"
_HOST_ERRORS = ("MemoryError", "_ArrayMemoryError", "ArrowMemoryError")
_DRIVER = re.compile(
    r"(?:CUDA|Cuda).{0,30}out of memory|_STATUS_ALLOC_FAILED|Failed to CUDA .alloc"
)


class Figures(NamedTuple):
    """None where the error does not say."""

    refuser: Refuser
    wanted: int | None
    total: int | None = None
    free: int | None = None
    allocated: int | None = None
    unused: int | None = None  # in torch's cache
    process: int | None = None  # all that this process holds, with its context


def figures_of(error: Error) -> Figures | None:
    """None unless memory ran out."""
    text = error.message
    wanted = _amount(text, "to allocate @")
    if "CPU out of memory. Tried to allocate" in text:
        return Figures("counter", wanted, allocated=_amount(text, "hold @"))
    if re.search("(CUDA|HIP) out of memory. Tried to allocate", text):
        return Figures(
            "allocator",
            wanted,
            _amount(text, "total capacity of @"),
            _amount(text, "of which @ is free"),
            _amount(text, "@ is allocated by PyTorch"),
            _amount(text, "@ is reserved by PyTorch but unallocated"),
            _amount(text, "this process has @ memory in use"),
        )
    if _DRIVER.search(text):
        return Figures("driver", None)
    if error.type in _HOST_ERRORS or re.search("DefaultCPUAllocator: (can't|not enough)", text):
        return Figures("host", wanted)
    return None


def _amount(text: str, pattern: str) -> int | None:
    found = re.search(pattern.replace("@", _AMOUNT), text)
    return int(float(found[1]) * _UNITS[found[2]]) if found else None
