"""Makes the moment at which gloo lets go of a tensor repeatable.

A worker thread of gloo's wakes the script when a collective is done, and only then drops the
tensors. Left alone, the script's next allocation would be counted sometimes with them and
sometimes without.
"""

import os
import threading
import time
from pathlib import Path
from typing import Any

import torch

PATIENCE = 0.5  # seconds; the threads may be busy with another collective
_TASKS = Path("/proc/self/task")
_WITHOUT_WORKER = ("c10d::send", "c10d::recv")


class PendingCollectives:
    """The collectives that may still hold tensors."""

    def __init__(self) -> None:
        self._works: list[Any] = []
        self._returning = False
        self._is_worker: dict[str, bool] = {}  # by thread
        self._waits = 0

    def note(self, name: str, result: Any) -> None:
        """An operator of torch.distributed has run."""
        self.settle()
        if isinstance(result, tuple):
            work = result[-1]
        else:
            work = result
        # Gloo's reduce-scatter never says that it is complete; to keep it would keep its tensors.
        if name == "_c10d_functional::wait_tensor" or "reduce_scatter" in name:
            self._returning = True
        elif isinstance(work, torch.ScriptObject) and not name.startswith(_WITHOUT_WORKER):
            self._works.append(torch.distributed.Work.unbox(work))

    def settle(self) -> None:
        """Wait until gloo has dropped the tensors of every collective that is done."""
        if self._works:
            pending = [work for work in self._works if work and not work.is_completed()]
            self._returning |= len(pending) < len(self._works)
            self._works = pending
        if self._returning:
            self._returning = False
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
    if torch.__version__ >= "2.7":
        return False
    return int(thread) not in {known.native_id for known in threading.enumerate()}
