"""What an out-of-memory error says in its own words."""

import re
from typing import Literal, NamedTuple

from nbdist.diagnose.causes.phrase import squash
from nbdist.diagnose.shared.oom import amount, parse_allocator_error
from nbdist.protocol.records import Error

OomSource = Literal["counter", "allocator", "driver", "host"]

_HOST_ERRORS = ("MemoryError", "_ArrayMemoryError", "ArrowMemoryError")
_DRIVER = re.compile(
    r"(?:CUDA|Cuda).{0,30}out of memory|_STATUS_ALLOC_FAILED|Failed to CUDA .alloc"
)


class Figures(NamedTuple):
    """None where the error does not say."""

    refuser: OomSource
    wanted: int | None
    total: int | None = None
    free: int | None = None
    allocated: int | None = None
    unused: int | None = None  # in torch's cache
    process: int | None = None  # all that this process holds, with its context


def figures_of(error: Error) -> Figures | None:
    """None unless memory ran out."""
    text = error.message
    wanted = amount(squash(text), "toallocate@")
    if "CPU out of memory. Tried to allocate" in text:
        return Figures("counter", wanted, allocated=amount(squash(text), "hold@"))
    if re.search("(CUDA|HIP) out of memory. Tried to allocate", text):
        said = parse_allocator_error(text)
        return Figures(
            "allocator", wanted, said.total, said.free, said.allocated, said.unused, said.process
        )
    if _DRIVER.search(text):
        return Figures("driver", None)
    if error.type in _HOST_ERRORS or re.search("DefaultCPUAllocator: (can't|not enough)", text):
        return Figures("host", wanted)
    return None
