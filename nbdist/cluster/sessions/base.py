"""A run's state under its lock, and waiting for that to change."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from nbdist.cluster.lock import StateLock
from nbdist.cluster.sessions.masking import EventMasker
from nbdist.launching import LaunchSpec
from nbdist.protocol.run_events import Entry
from nbdist.state import RunState

NOTICEABLE = 0.1

Listener = Callable[[Entry], None]


class BaseSession:
    spec: LaunchSpec
    state: RunState

    def __init__(self, listeners: list[Listener]) -> None:
        self.lock = StateLock()
        self.listeners = listeners
        self.masker = EventMasker()
        self._blocked_since: list[float] = []  # of the main thread's calls, outermost first

    def wait(self, done: Callable[[], object], timeout: float | None = None) -> bool:
        """`done` is tried under the lock, after every batch of events and every tick."""
        with self.lock:
            return bool(
                self.lock.wait_for(lambda: done() or self.state.stopped, timeout) and done()
            )

    @contextlib.contextmanager
    def blocking(self) -> Iterator[None]:
        """Marks a call that keeps the kernel busy, so that the dashboard can say so."""
        if threading.current_thread() is threading.main_thread():
            calls = self._blocked_since
        else:
            calls = []
        calls.append(time.monotonic())
        try:
            yield
        finally:
            calls.pop()

    @property
    def blocks_kernel(self) -> bool:
        """A quick cell does not count, or each one would make the dashboard flicker and redraw."""
        return any(time.monotonic() - since > NOTICEABLE for since in self._blocked_since[:1])
