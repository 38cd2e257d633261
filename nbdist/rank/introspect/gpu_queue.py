"""What a rank's GPU has yet to run. Nothing here waits without a limit or starts CUDA.

An NCCL call only queues a kernel, so the script may be far ahead of the call that the GPU is in.
"""

import contextlib
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from nbdist.protocol.records import QUEUE_DEPTH, Collective
from nbdist.rank.introspect.cuda import current_stream

POOL_SIZE = 32  # torch hands out this many streams of each priority, in turn
HIGHEST_PRIORITY = -100  # torch rounds it to the highest that the GPU has
POLL = 0.001
IDLE_STREAM_ANSWERS_WITHIN = 0.2


class _Queued(NamedTuple):
    call: Collective
    stream: Any
    reached: Any  # an event just before the call


class GpuQueue:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._streams: dict[int, list[Any]] = {}  # by GPU, once NCCL has used it
        self._calls: deque[_Queued] = deque(maxlen=QUEUE_DEPTH)
        self._markers: dict[Any, tuple[Any, float]] = {}  # by stream: an event, and its time
        self._side_streams: dict[int, Any] = {}
        self._issuing = 0
        self.capturing = False  # any query would end a CUDA graph's capture with an error

    @property
    def gpus(self) -> list[int]:
        """Those on which the rank has called NCCL."""
        return list(self._streams)

    @contextlib.contextmanager
    def issuing(self, call: Collective, gpu: int) -> Iterator[None]:
        """Around each NCCL call."""
        with self._lock:
            self._issuing += 1
        try:
            if not self.capturing:
                with contextlib.suppress(RuntimeError):  # the call itself meets a sticky error
                    self._mark(call, gpu)
            yield
        finally:
            with self._lock:
                self._issuing -= 1

    def _mark(self, call: Collective, gpu: int) -> None:
        if gpu not in self._streams:
            self._streams[gpu] = _all_streams(gpu)
        stream = current_stream(gpu)
        self._calls.append(_Queued(call, stream, stream.record_event()))

    def begin_capture(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            self.capturing = True
        try:
            return call(*args, **kwargs)
        except BaseException:
            self.capturing = False
            raise

    def end_capture(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return call(*args, **kwargs)
        finally:
            self.capturing = False

    @contextlib.contextmanager
    def holding_calls_back(self) -> Iterator[None]:
        """A GPU that is not `busy` cannot get stuck during this block."""
        with self._lock:
            yield

    def busy(self) -> bool:
        """Whether a collective may be unfinished."""
        with self._lock:
            if self._issuing or (self._streams and self.capturing):
                return True
            return not all(_is_done(s) for own in list(self._streams.values()) for s in own)

    def holds_up_script(self) -> bool:
        """Whether work is queued on the stream from which the latest NCCL call was made."""
        with self._lock:
            return bool(self._calls) and not self.capturing and not _is_done(self._calls[-1].stream)

    def unfinished(self) -> Collective | None:
        """The call that a busy GPU has got to."""
        with self._lock:
            if self.capturing or not self.busy():
                return None
            reached = [queued for queued in list(self._calls) if _is_done(queued.reached)]
            latest = {queued.stream: queued for queued in reached}
            for queued in reached:
                if latest[queued.stream] is queued and not _is_done(queued.stream):
                    return queued.call
            return reached[-1].call if reached else None

    def drains(self, stream: Any, patience: float) -> bool:
        """Wait for what is now queued on a stream, and raise its errors.

        The time that an earlier caller has waited in vain counts, so only the first one waits.
        """
        if self.capturing:
            return False
        if stream.query():
            return True
        if stream in self._markers and not _await_event(*self._markers[stream], patience):
            return False
        self._markers[stream] = stream.record_event(), time.monotonic()
        return _await_event(*self._markers[stream], patience)

    def side_stream(self, gpu: int) -> Any:
        """A stream that runs although the script's is stuck, or None.

        An empty one may share a hardware queue with the stuck one, so each is tried.
        """
        if gpu in self._side_streams:
            kept = [self._side_streams[gpu]]
        else:
            kept = []
        for stream in (*kept, *reversed(self._streams[gpu])):
            now = time.monotonic()
            if stream.query() and _await_event(
                stream.record_event(), now, IDLE_STREAM_ANSWERS_WITHIN
            ):
                self._side_streams[gpu] = stream
                return stream
        return None

    def forget(self) -> None:
        self._calls.clear()


def _all_streams(gpu: int) -> list[Any]:
    """NCCL's own streams come from torch's pool too. A whole round leaves the pool as it was."""
    cuda = sys.modules["torch.cuda"]
    streams = [cuda.default_stream(gpu)]
    for priority in (0, HIGHEST_PRIORITY):
        streams += [cuda.Stream(gpu, priority) for _ in range(POOL_SIZE)]
    return streams


def _is_done(stream_or_event: Any) -> bool:
    try:
        return bool(stream_or_event.query())
    except RuntimeError:  # after a sticky error, nothing runs any more
        return True


def _await_event(event: Any, since: float, patience: float) -> bool:
    while not event.query():
        if time.monotonic() > since + patience:
            return False
        time.sleep(POLL)
    return True
