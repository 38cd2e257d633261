"""What a rank runs, and how it is watched."""

from typing import Literal

from nbdist.protocol.devices import DeviceKind
from nbdist.protocol.records import Record

FUNCTION_FILE = "function.pickle"  # in a run's folder


class Program(Record, frozen=True):
    kind: Literal["script", "module", "cell", "idle", "function", "command"]
    target: str = (
        ""  # a path as the user wrote it, a module's or a function's name, a cell's source
    )
    args: tuple[str, ...] = ()


class Pickled(Record, frozen=True):
    """Objects of the notebook, on their way to the ranks."""

    data: bytes
    sources: dict[str, str]  # of the cells that define them, by the name that their code has
    search_path: tuple[str, ...]  # the kernel's, for the modules that they refer to
    python: tuple[int, int]


class Watch(Record, frozen=True):
    """What a rank does beyond stepping."""

    memory_limit: int | None = None
    track_memory: bool = False
    sandboxed: bool = False  # nbdist started this run by itself, so it must do no harm
    # Only an attached process can do without these.
    hold_at_start: bool = True
    hold_on_failure: bool = True
    may_spawn: bool = False  # no launcher was named, so the script may start ranks of its own
    leave_room: bool = False  # it fills GPUs that others use, so it must stop short of full


class RankPlan(Record, frozen=True):
    """All that a node needs to start one rank."""

    rank: int
    world_size: int
    device: DeviceKind
    program: Program
    env: dict[str, str]  # the variables that differ between ranks or between runs
    watch: Watch = Watch()
