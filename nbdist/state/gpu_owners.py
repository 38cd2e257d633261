"""Which of NVML's processes are our ranks, where NVML gives the host's pids, as in a container."""

from collections.abc import Sequence

from msgspec.structs import replace

from nbdist.protocol.events import Sampled
from nbdist.protocol.records import Gpu, GpuProcess
from nbdist.state.rank import RankState

MOST_BESIDE_TORCH = 4 * 2**30  # a context, NCCL's buffers and the libraries' kernels


class GpuOwners:
    """Of one node. A rank that NVML does not list is recognised by its size, and remembered."""

    def __init__(self) -> None:
        self.host_pids: dict[int, int] = {}  # by rank

    def learn(self, sample: Sampled, first: Sampled, ranks: Sequence[RankState]) -> None:
        """`first` is from before the ranks started."""
        older = {process.pid for gpu in first.gpus for process in gpu.processes or ()}
        for gpu in sample.gpus:
            listed = {process.rank for process in gpu.processes or ()}
            for rank in ranks:
                if not (rank.alive and rank.memory.reserved and rank.memory.gpu == gpu.uuid):
                    continue
                if rank.rank in listed:
                    self.host_pids.pop(rank.rank, None)
                elif rank.rank not in self.host_pids:
                    taken = older | set(self.host_pids.values())
                    if process := _closest(gpu, rank.memory.reserved, taken):
                        self.host_pids[rank.rank] = process.pid

    def named(self, sample: Sampled) -> Sampled:
        """The host's pids say nothing about the processes that have the same numbers here."""
        if not self.host_pids:
            return sample
        ranks = {pid: rank for rank, pid in self.host_pids.items()}
        return replace(sample, gpus=tuple(_with_owners(gpu, ranks) for gpu in sample.gpus))


def _closest(gpu: Gpu, reserved: int, taken: set[int]) -> GpuProcess | None:
    fitting = [
        process
        for process in gpu.processes or ()
        if process.pid not in taken and process.rank is None
        if process.used and 0 <= process.used - reserved <= MOST_BESIDE_TORCH
    ]
    return min(fitting, key=lambda process: process.used or 0, default=None)


def _with_owners(gpu: Gpu, ranks: dict[int, int]) -> Gpu:
    if not gpu.processes:
        return gpu
    processes = (GpuProcess(p.pid, p.used, rank=ranks.get(p.pid)) for p in gpu.processes)
    return replace(gpu, processes=tuple(processes))
