"""Readings of a rank's device that never start CUDA, open a context or block for good."""

import contextlib
import mmap
import re
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from nbdist.protocol.records import RankMemory
from nbdist.rank.introspect.cuda import gpus_in_use, started_cuda, uuid_of
from nbdist.rank.introspect.gpu_queue import GpuQueue

REFRESH_INTERVAL = 0.2

_STICKY = re.compile(
    r"CUDA error: (device-side assert|an illegal|misaligned address|unspecified launch failure)"
)


def is_sticky(error: Exception) -> bool:
    """Whether an earlier kernel failed, so that every later call of CUDA raises this error."""
    return isinstance(error, RuntimeError) and _STICKY.search(str(error)) is not None


def resident_bytes() -> int | None:
    try:
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    except OSError:
        return None


class Device:
    """The GPU that the script works on. CUDA's current device is per thread, so it is noted.

    The allocator stays locked while it frees memory, and that waits for the GPU, for good behind
    a stuck collective. Reading its statistics waits for that lock with the GIL held. So nbdist's
    own threads read them only while the GPU is idle, and otherwise use the script's last reading.
    """

    def __init__(self) -> None:
        self.index: int | None = None
        self.queue = GpuQueue()
        self._uuids: dict[int, str] = {}
        self._latest = RankMemory()
        self._latest_index: int | None = None
        self._read_at = 0.0
        self._cleared = threading.local()

    @property
    def latest(self) -> RankMemory:
        """The last reading, which costs nothing."""
        return self._latest

    def note(self) -> None:
        """Call on the script's thread."""
        if cuda := started_cuda():
            with contextlib.suppress(RuntimeError):  # a sticky error must not end a failed rank
                self.index = cuda.current_device()

    def refresh(self) -> None:
        """Call often on the script's threads, since no other may read while the GPU is busy."""
        if self.queue.gpus and time.monotonic() > self._read_at + REFRESH_INTERVAL:
            self.memory()

    @contextlib.contextmanager
    def allocator_seen_unlocked(self) -> Iterator[None]:
        """Let this thread read the statistics although the GPU is busy."""
        self._cleared.to_read = True
        try:
            yield
        finally:
            self._cleared.to_read = False

    def memory(self) -> RankMemory:
        cuda = started_cuda()
        if cuda is None:
            return RankMemory()
        ours = threading.current_thread().name.startswith("nbdist-")
        if not ours or getattr(self._cleared, "to_read", False):
            self._read(cuda)
        else:
            with self.queue.holding_calls_back():
                if not self.queue.busy():
                    self._read(cuda)
        return self._latest

    def _read(self, cuda: ModuleType) -> None:
        self._read_at = time.monotonic()
        try:
            self._latest_index = self._in_use(cuda)
            self._latest = self._cuda_memory(cuda, self._latest_index)
        except RuntimeError:  # a sticky CUDA error
            self._latest = RankMemory()

    def _in_use(self, cuda: ModuleType) -> int | None:
        """The GPU with the rank's memory, which need not be its current device."""
        if self.index is not None and cuda.memory_reserved(self.index):
            return self.index
        return next(iter(gpus_in_use()), self.index)

    def _cuda_memory(self, cuda: ModuleType, index: int | None) -> RankMemory:
        if index is None:
            return RankMemory()
        if index not in self._uuids:
            self._uuids[index] = uuid_of(index)
        stats = cuda.memory_stats_as_nested_dict(index)
        allocated = stats["allocated_bytes"]["all"]
        return RankMemory(
            gpu=self._uuids[index],
            allocated=allocated["current"],
            reserved=stats["reserved_bytes"]["all"]["current"],
            peak=allocated["peak"],
        )

    def bind_thread(self) -> None:
        """Keep a thread of ours from opening a context on GPU 0."""
        cuda, memory = started_cuda(), self.memory()
        if cuda and memory.reserved:
            cuda.set_device(self._latest_index)
        elif cuda and self.index:
            cuda.set_device(self.index)

    def settle(self, deadline: float) -> bool:
        """Wait for the queued kernels, and raise their errors. False if some are still pending.

        `synchronize()` would never return behind a collective that a peer has not joined.
        """
        cuda = started_cuda()
        if cuda is None:
            return True
        self.memory()
        if self._latest_index is None or self._latest.reserved == 0:
            return True
        return self.queue.drains(cuda.current_stream(self._latest_index), deadline)
