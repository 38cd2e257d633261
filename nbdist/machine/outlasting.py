"""Waits for processes as a launcher does, once nbdist no longer watches them."""

import contextlib
import math
import os
import signal
import time
from collections.abc import Callable, Iterable

import psutil

POLL = 0.1


def wait_as_launcher(
    pids: Iterable[int], grace: float, rest: Callable[[float], object] = time.sleep
) -> int:
    """When one fails, or we are signalled, the others get SIGTERM. Returns 0 if none failed."""
    living, status, kill_at = set(pids), 0, math.inf

    def signal_all(number: int) -> None:
        for pid in list(living):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def end(*_: object) -> None:
        nonlocal kill_at
        if kill_at == math.inf:
            kill_at = time.monotonic() + grace
            signal_all(signal.SIGTERM)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, end)
    while living:
        rest(POLL)
        for pid in list(living):
            if (code := _exit_code(pid)) is not None:
                living.remove(pid)
                if code != 0:
                    status = 1
                    end()
        if time.monotonic() > kill_at:
            signal_all(signal.SIGKILL)
    return status


def _exit_code(pid: int) -> int | None:
    """That of a process which is not our child is unknown, and counts as 0."""
    try:
        return psutil.Process(pid).wait(0) or 0
    except psutil.TimeoutExpired:
        return None
    except psutil.NoSuchProcess:
        return 0
