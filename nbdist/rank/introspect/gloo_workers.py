"""gloo's worker threads, which drop a collective's tensors after they have woken the script."""

import os
import sys
import threading
import time
from pathlib import Path

PATIENCE = 0.5  # seconds; the threads may be busy with another collective
_TASKS = Path("/proc/self/task")


class GlooWorkers:
    def __init__(self) -> None:
        self._is_worker: dict[str, bool] = {}  # by thread
        self._waits = 0

    def wait_until_idle(self) -> None:
        self._waits += 1
        if self._waits.bit_count() == 1:  # a new thread takes a moment to name itself
            self._is_worker.clear()
        give_up = time.monotonic() + PATIENCE
        # Twice, because a worker that waits for the GIL looks asleep for an instant.
        while (self._any_running() or self._any_running()) and time.monotonic() < give_up:
            time.sleep(0.0001)

    def _any_running(self) -> bool:
        try:
            return any(map(self._is_running_worker, os.listdir(_TASKS)))  # noqa: PTH208
        except OSError:  # not Linux, or a thread has just ended
            return False

    def _is_running_worker(self, thread: str) -> bool:
        if not self._is_worker.get(thread, True):
            return False
        name, _, rest = (_TASKS / thread / "stat").read_bytes().rpartition(b") ")
        self._is_worker[thread] = name.endswith(b"gloo_runloop") or _may_be_unnamed_worker(thread)
        return self._is_worker[thread] and not rest.startswith(b"S")


def _may_be_unnamed_worker(thread: str) -> bool:
    """torch 2.6 does not name them, so any thread that is not Python's may be one."""
    if sys.modules["torch"].__version__ >= "2.7":
        return False
    return int(thread) not in {known.native_id for known in threading.enumerate()}
