"""What was seen of a job's processes while they were watched from outside."""

from dataclasses import dataclass, field
from typing import Literal

from nbdist.protocol.records import Collective, Frame, Stack, innermost_user_frame
from nbdist.protocol.routes import Route

# "may compute": some GPU does, and NVML does not say whose.
GpuUse = Literal["computes", "may compute", "stands still", "unknown"]


@dataclass(frozen=True)
class Usage:
    """Over the whole watch. CPU time is a share of one core."""

    cpu: float = 0.0  # of the thread that runs the script
    wakeups: int = 0  # of that thread
    page_faults: int = 0  # of that thread
    threads_cpu: float = 0.0  # of its other threads
    children_cpu: float = 0.0
    io_bytes: int = 0  # with its children's


@dataclass(frozen=True)
class RankReading:
    rank: int
    pid: int
    stacks: list[Stack] = field(default_factory=list)  # the thread that runs the script is first
    unreadable: str = ""  # why there are no stacks
    variables: dict[str, str] = field(default_factory=dict)  # simple locals, as Python writes them
    joins_as: tuple[int, int] | None = None  # the rank and world size in init_process_group
    call: Collective | None = None  # the one that is on its stack
    queued: Collective | None = None  # on NCCL, the last one before its line, by the source
    one_sided: Frame | None = None  # an earlier `if` on the rank, whose body communicates
    worker: Frame | None = None  # where a DataLoader worker is that it waits for
    moved: bool = False  # its stack changed
    script_moved: bool = False  # so did the user's lines or variables, or those of its workers
    usage: Usage = Usage()
    holds_gil: bool = False
    suspended: bool = False
    waits_for_disk: bool = False
    sleep_left: float | None = None  # seconds
    polls: bool = False  # its line is in a `while` loop that does little else
    on_nccl: bool = False
    gpu: GpuUse = "unknown"
    edited: bool = False  # its source has changed since it started

    @property
    def frames(self) -> tuple[Frame, ...]:
        return self.stacks[0].frames if self.stacks else ()

    @property
    def where(self) -> Frame | None:
        return innermost_user_frame(self.frames)


@dataclass(frozen=True)
class RasReading:
    """NCCL's own report on its communicators."""

    report: str = ""
    problems: tuple[str, ...] = ()  # its errors and warnings, if two readings had the same
    pids: frozenset[int] = frozenset()  # that those name
    counts_moved: bool = False
    unavailable: str = ""  # why a socket that the job has gave no report


@dataclass(frozen=True)
class JobReading:
    ranks: list[RankReading]
    seconds: float
    world_size: int
    ended: tuple[int, ...] = ()  # ranks that belong on this machine, and have no process
    routes: dict[int, Route] = field(default_factory=dict)
    ras: RasReading = RasReading()

    @property
    def remote(self) -> list[int]:
        here = {rank.rank for rank in self.ranks}.union(self.ended)
        return [rank for rank in range(self.world_size) if rank not in here]
