"""The lock around a run's state, which the kernel's interrupt cannot leave in a wrong state."""

import _thread
import threading
from collections.abc import Callable


class StateLock(_thread.RLock):  # type: ignore[misc]
    """Used like a `threading.Condition`.

    That class takes and releases its lock in Python code, where a KeyboardInterrupt can land
    between two steps. Here, `with` is the lock's own, and `wait_for` repairs what is left.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition(self)

    def notify_all(self) -> None:
        self._changed.notify_all()

    def wait_for(self, done: Callable[[], object], timeout: float | None = None) -> object:
        try:
            return self._changed.wait_for(done, timeout)
        except KeyboardInterrupt:
            if not self._is_owned():  # type: ignore[attr-defined]
                self.acquire()
            raise
