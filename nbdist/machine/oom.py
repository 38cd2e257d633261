"""The kernel's count of the processes that its OOM killer has ended."""

from collections import deque
from pathlib import Path

from nbdist.machine.cgroups import lines_of, memory_cgroups

SAMPLES_KEPT = 20


def oom_kills() -> int | None:
    """How many processes the OOM killer has ended: in this cgroup if it says, else anywhere."""
    own = [cgroup.folders[0] / cgroup.files.oom_kills for cgroup in memory_cgroups()]
    for counters in (*own, Path("/proc/vmstat")):
        for line in lines_of(counters):
            if line.startswith("oom_kill "):
                return int(line.split()[1])
    return None


class RecentOomKills:
    """Only a kill within the last few samples is evidence about a rank that dies now."""

    def __init__(self) -> None:
        self._counts = deque([oom_kills()], maxlen=SAMPLES_KEPT)

    def sample(self) -> None:
        self._counts.append(oom_kills())

    def any(self) -> bool:
        return oom_kills() != self._counts[0]
