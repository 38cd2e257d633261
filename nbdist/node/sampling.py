"""Reads memory on a thread of its own, since a broken driver can hang any NVML call."""

import contextlib
import threading
import time
from collections.abc import Callable

import msgspec
import psutil

from nbdist.machine.host import host_memory
from nbdist.machine.nvml import GpuReader
from nbdist.node.release import Release
from nbdist.protocol.events import Sampled
from nbdist.protocol.records import Gpu, RankMemory

LEAST_INTERVAL = 0.01
BUSY_INTERVAL = 0.25
IDLE_INTERVAL = 1.0
RELEASE_DEADLINE = 10.0


class Sampler:
    def __init__(self, deliver: Callable[[Sampled], None]) -> None:
        self.pids: dict[int, int] = {}  # by rank
        self.memory: dict[int, RankMemory] = {}  # what each rank last said of its own
        self.busy_until = 0.0
        self._deliver = deliver
        self._reader = GpuReader()
        self._wake = threading.Event()
        self._sampled = threading.Condition()
        self._begun = self._finished = 0  # counts of samples
        self._latest = Sampled(0, 0, {})
        self._at_start: Sampled | None = None  # the first sample of the run
        threading.Thread(target=self._run, name="nbdist-sampler", daemon=True).start()

    def sample_soon(self) -> None:
        self._wake.set()

    def watch(self, pids: dict[int, int]) -> None:
        """Follow a new run's ranks."""
        self.pids, self._at_start = pids, None
        self.sample_soon()

    def wait_until_released(self, pids: set[int]) -> Sampled | None:
        """A killed process's GPU memory can take seconds to come back. None if there was none."""
        with self._sampled:
            release = Release(pids, list(self.memory.values()), self._at_start, self._latest)
            self.memory = {}
            self.sample_soon()
            if not release.expected:
                return None
            begun = self._begun

            def released() -> bool:
                self.sample_soon()
                return self._finished > begun and release.is_over(self._latest)

            fresh = self._sampled.wait_for(released, RELEASE_DEADLINE) or self._finished > begun
            return self._latest if fresh else None

    def _run(self) -> None:
        while True:
            self._begun += 1
            sample = self._sample()
            self._deliver(sample)
            with self._sampled:
                self._latest, self._finished = sample, self._begun
                self._at_start = self._at_start or sample
                self._sampled.notify_all()
            time.sleep(LEAST_INTERVAL)
            if time.monotonic() < self.busy_until:
                interval = BUSY_INTERVAL
            else:
                interval = IDLE_INTERVAL
            self._wake.wait(interval)
            self._wake.clear()

    def _sample(self) -> Sampled:
        pids, host, resident, suspended = dict(self.pids), host_memory(), {}, []
        for rank, pid in pids.items():
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                resident[rank] = process.memory_info().rss
                if process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                    suspended.append(rank)
        ranks = {pid: rank for rank, pid in pids.items()}
        gpus = tuple(_with_ranks(gpu, ranks) for gpu in self._reader.read())
        no_gpus = self._reader.unavailable
        return Sampled(host.total, host.free, resident, gpus, no_gpus, tuple(suspended))


def _with_ranks(gpu: Gpu, ranks: dict[int, int]) -> Gpu:
    if not gpu.processes:
        return gpu
    replace = msgspec.structs.replace
    return replace(
        gpu, processes=tuple(replace(p, rank=_owner(p.pid, ranks)) for p in gpu.processes)
    )


def _owner(pid: int, ranks: dict[int, int]) -> int | None:
    if pid in ranks:
        return ranks[pid]
    with contextlib.suppress(psutil.Error):
        return next(
            (ranks[up.pid] for up in psutil.Process(pid).parents() if up.pid in ranks), None
        )
    return None
