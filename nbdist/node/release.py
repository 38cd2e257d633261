"""Whether ranks that were killed have given their GPU memory back."""

from collections.abc import Sequence
from dataclasses import dataclass

from nbdist.protocol.events import Sampled
from nbdist.protocol.records import Gpu, RankMemory

JITTER = 64 * 2**20  # less than any context, and more than an idle GPU's use varies


@dataclass(frozen=True)
class Release:
    pids: set[int]
    memory: Sequence[RankMemory]  # what the ranks last said of their own
    at_start: Sampled | None
    at_end: Sampled  # the last one before they were killed

    @property
    def expected(self) -> bool:
        return any(self._lists_them(gpu) or self._reserved(gpu) for gpu in self.at_end.gpus)

    def is_over(self, now: Sampled) -> bool:
        return not any(self._lists_them(gpu) or self._too_full(gpu) for gpu in now.gpus)

    def _lists_them(self, gpu: Gpu) -> bool:
        return any(process.pid in self.pids for process in gpu.processes or ())

    def _reserved(self, gpu: Gpu) -> int:
        return sum(memory.reserved or 0 for memory in self.memory if memory.gpu == gpu.uuid)

    def _too_full(self, gpu: Gpu) -> bool:
        """Where NVML lists the host's pids, or none, only the amount in use can tell."""
        first, last = _same(gpu, self.at_start), _same(gpu, self.at_end)
        if self._lists_them(last) or not self._reserved(gpu):
            return False
        # The second is for a GPU on which another process has grown since the start.
        allowed = max((first.used or 0) + JITTER, (last.used or 0) - self._reserved(gpu))
        return (gpu.used or 0) > allowed


def _same(gpu: Gpu, sample: Sampled | None) -> Gpu:
    gpus = sample.gpus if sample else ()
    return next((other for other in gpus if other.index == gpu.index), Gpu(gpu.index))
