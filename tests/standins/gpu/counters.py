"""What a process has done to the simulated GPUs. The counts stay after it has ended."""

import os
import struct
from pathlib import Path

LAYOUT = struct.Struct("QQ")  # `Counters` in src/machine/counters.cpp


def synchronizations(pid=None):
    """How many calls have made the process wait for a GPU. Without a pid, this process."""
    return _read(pid)[0]


def contexts(pid=None):
    """The GPUs that it has opened a context on, by NVML's numbers."""
    bits = _read(pid)[1]
    return {gpu for gpu in range(bits.bit_length()) if bits >> gpu & 1}


def _read(pid):
    file = Path(os.environ["SIMGPU_FOLDER"], f"counters-{pid or os.getpid()}")
    if not file.exists():  # it has not used a GPU
        return 0, 0
    return LAYOUT.unpack(file.read_bytes().ljust(LAYOUT.size, b"\0"))
