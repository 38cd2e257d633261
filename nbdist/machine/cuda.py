"""Whether CUDA starts. It is tried in a fresh process, through the driver's library alone."""

import ctypes
import sys
from collections.abc import Mapping

from nbdist.machine.isolated import NoAnswer, ask_fresh_process
from nbdist.protocol.records import Record

TIME_LIMIT = 30.0
NO_DEVICE = 100


class CudaStart(Record, frozen=True):
    error: str | None = None
    code: int | None = None
    # The newest CUDA that can run. With a forward-compatibility package it is newer than NVML's.
    version: tuple[int, int] | None = None


def try_cuda(env: Mapping[str, str]) -> CudaStart:
    try:
        return ask_fresh_process(sys.executable, env, "cuda.start_cuda", CudaStart, TIME_LIMIT)
    except NoAnswer as silence:
        return CudaStart(f"cuInit {silence}")


def start_cuda() -> CudaStart:
    """This opens no context, so it takes no memory on any GPU."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        return CudaStart(f"the driver's CUDA library does not load ({error})")
    if code := library.cuInit(0):
        return CudaStart(f"cuInit fails with error {code}{_name(library, code)}", code)
    number = ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(number))
    return CudaStart(version=cuda_version(number.value))


def cuda_version(number: int | None) -> tuple[int, int] | None:
    """12080 is 12.8."""
    if not number:
        return None
    return (number // 1000, number % 1000 // 10)


def _name(library: ctypes.CDLL, code: int) -> str:
    name = ctypes.c_char_p()
    if hasattr(library, "cuGetErrorName"):
        library.cuGetErrorName(code, ctypes.byref(name))
    if not name.value:
        return ""
    return f" ({name.value.decode()})"
