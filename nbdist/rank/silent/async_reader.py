"""Brings numbers from a device to Python without waiting for it."""

import ctypes
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nbdist.rank.introspect.cuda import current_stream

DEADLINE = 2.0  # seconds; the GPU may stand behind a collective for good

Then = Callable[[list[Any]], object]

_spare_buffers: dict[tuple[Any, int], list[Any]] = defaultdict(list)  # by dtype and length


@dataclass
class _Copy:
    """Scalars on their way from one device."""

    places: list[int]
    values: Any
    arrival: Any  # an event, or None if they are here


class AsyncReader:
    """Callbacks run in the order of their readings: at once on the CPU, else in a later `poll`."""

    def __init__(self) -> None:
        self._queue: deque[tuple[list[_Copy], list[Any], Then]] = deque()

    @property
    def behind(self) -> bool:
        return bool(self._queue)

    def take(self, scalars: list[Any], then: Then) -> None:
        """`scalars` are tensors of one element and one dtype. A None or an int stays as it is."""
        if not self._queue and all(_is_known(scalar) or scalar.is_cpu for scalar in scalars):
            then([scalar if _is_known(scalar) else scalar.item() for scalar in scalars])
            return
        by_device = defaultdict(list)
        for place, scalar in enumerate(scalars):
            if not _is_known(scalar):
                by_device[scalar.device].append(place)
        copies = [_Copy(at, *send_home([scalars[i] for i in at])) for at in by_device.values()]
        known = [scalar if _is_known(scalar) else None for scalar in scalars]
        self._queue.append((copies, known, then))

    def poll(self) -> None:
        """Call on the script's thread only."""
        while self._queue and all(map(_arrived, self._queue[0][0])):
            copies, values, then = self._queue.popleft()
            for copy in copies:
                for place, value in zip(copy.places, copy.values.tolist(), strict=True):
                    values[place] = value
                if copy.arrival is not None:
                    _spare_buffers[copy.values.dtype, len(copy.values)].append(copy.values)
            then(values)

    def drain(self) -> None:
        """Wait for a while. Only for a script that is about to pause, or has ended."""
        give_up = time.monotonic() + DEADLINE
        self.poll()
        while self._queue and time.monotonic() < give_up:
            time.sleep(0.001)
            self.poll()


def _is_known(scalar: Any) -> bool:
    return scalar is None or type(scalar) is int


def send_home(scalars: list[Any]) -> tuple[Any, Any]:
    torch = sys.modules["torch"]
    if len(scalars) == 1:
        stacked = scalars[0].reshape(1)
    else:
        stacked = torch.stack([scalar.reshape(()) for scalar in scalars])
    if not stacked.is_cuda:
        return stacked.to("cpu", copy=True), None
    values = _pinned_buffer(stacked.dtype, len(stacked)).copy_(stacked, non_blocking=True)
    return values, current_stream(stacked.device).record_event()


def _pinned_buffer(dtype: Any, length: int) -> Any:
    """Used again and never freed: freeing one after a device-side assert aborts the process."""
    if spare := _spare_buffers[dtype, length]:
        return spare.pop()
    torch = sys.modules["torch"]
    with torch.inference_mode(False):
        buffer = torch.empty(length, dtype=dtype, device="cpu", pin_memory=True)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(buffer))
    return buffer


def _arrived(copy: _Copy) -> bool:
    return copy.arrival is None or bool(copy.arrival.query())
