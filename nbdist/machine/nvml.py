"""Readings from NVML. A call can hang on a broken driver, so make them from a thread."""

from collections.abc import Callable
from typing import Any, TypeVar

import pynvml

from nbdist.machine.processes import command_of
from nbdist.protocol.records import Gpu, GpuProcess

Value = TypeVar("Value")

NO_LIBRARY = "no NVIDIA driver is installed"
NO_GPU = "the driver lists no GPU"

# The bits of nvmlClocksThrottleReasons, in nvidia-smi's words.
THROTTLE_REASONS = {
    0x02: "Applications Clocks Setting",
    0x04: "SW Power Cap",
    0x08: "HW Slowdown",
    0x20: "SW Thermal Slowdown",
    0x40: "HW Thermal Slowdown",
    0x80: "HW Power Brake Slowdown",
}


class GpuReader:
    """Reads every GPU of the machine, whatever CUDA_VISIBLE_DEVICES says."""

    def __init__(self) -> None:
        self.unavailable: str | None = None  # after a read: why there are no GPUs in it
        self._started = False
        self._known: dict[int, Gpu] = {}

    def read(self) -> tuple[Gpu, ...]:
        if self.unavailable == NO_LIBRARY:
            return ()
        try:
            if not self._started:
                pynvml.nvmlInit()
                self._started = True
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            missing = error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
            if missing:
                self.unavailable = NO_LIBRARY
            else:
                self.unavailable = _failure(error)
            count = 0
        else:
            self.unavailable = None if count else NO_GPU
        # A GPU that drops out of the count stays, and its readings say why they are missing.
        self._known = {index: self._gpu(index) for index in range(max(count, len(self._known)))}
        return tuple(self._known.values())

    def _gpu(self, index: int) -> Gpu:
        known = self._known.get(index, Gpu(index))
        unavailable: dict[str, str] = {}

        def ask(query: Callable[[Any], Value], *fields: str) -> Value | None:
            try:
                return query(pynvml.nvmlDeviceGetHandleByIndex(index))
            except pynvml.NVMLError as error:
                unavailable.update(dict.fromkeys(fields, str(error)))
                return None

        uuid = known.uuid or ask(lambda handle: text(pynvml.nvmlDeviceGetUUID(handle)), "uuid")
        name = known.name or ask(lambda handle: text(pynvml.nvmlDeviceGetName(handle)), "name")
        total, used, free = ask(_memory, "total", "used", "free") or (None, None, None)
        utilisation, of_memory = ask(_utilisation, "utilisation") or (None, None)
        processes = ask(_processes, "processes")
        readings = (total, used, free, utilisation, processes)
        return Gpu(index, uuid, name, *readings, unavailable, ask(_throttled) or (), of_memory)


def _failure(error: pynvml.NVMLError) -> str:
    return f"NVML fails with error {error.value} ({error})"


def text(value: str | bytes) -> str:
    """Older releases of nvidia-ml-py return bytes."""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value


def _memory(handle: Any) -> tuple[int, int, int]:
    try:
        # As in nvidia-smi, `used` then leaves out what the driver reserves for itself.
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
    except (pynvml.NVMLError, AttributeError, TypeError):  # a driver or a pynvml before 510
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    return memory.total, memory.used, memory.free


def _utilisation(handle: Any) -> tuple[int, int]:
    rates = pynvml.nvmlDeviceGetUtilizationRates(handle)
    return rates.gpu, rates.memory


def _throttled(handle: Any) -> tuple[str, ...]:
    bits = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle)
    return tuple(reason for bit, reason in THROTTLE_REASONS.items() if bits & bit)


def _processes(handle: Any) -> tuple[GpuProcess, ...]:
    return tuple(
        GpuProcess(process.pid, process.usedGpuMemory, command_of(process.pid))
        for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
    )
