"""Plain descriptions of what a rank or a machine holds. Events and answers carry them."""

import os.path

import msgspec

QUEUE_DEPTH = 1100  # a launch blocks behind about 1,024 kernels, so Python gets no further ahead

MESSAGES = ("send", "recv")
# Calls that make a group. They are recorded as collectives, since they too wait for peers.
MEETINGS = ("init_process_group", "new_group", "split_group")

# How many batches a rank's DataLoaders have handed out so far, and how often one has run out.
Drawn = tuple[int, int]


class Record(msgspec.Struct, frozen=True):
    pass


class Frame(Record, frozen=True, gc=False):
    file: str
    line: int
    function: str
    code: str = ""
    user: bool = False  # the user's own code, as opposed to a library's

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"  # noqa: PTH119


def innermost_user_frame(frames: tuple[Frame, ...]) -> Frame | None:
    return next((frame for frame in reversed(frames) if frame.user), None)


class Error(Record, frozen=True):
    type: str
    message: str
    frames: tuple[Frame, ...] = ()  # outermost first
    cause: "Error | None" = None


class Stack(Record, frozen=True):
    thread: str
    frames: tuple[Frame, ...]  # outermost first


class Group(Record, frozen=True):
    """A process group. Its key is the same on every member."""

    key: str
    name: str
    ranks: tuple[int, ...]
    backend: str
    timeout: float  # the script's own, in seconds; the real one is raised to allow for pauses
    dimension: str = ""  # its name in a DeviceMesh, such as "tp"


# A large run keeps so many of these that tracking them would take a third of the kernel's time.
class Collective(Record, frozen=True, array_like=True, gc=False):
    """One call that a rank issued to a group. Ranks in it are global ranks."""

    group: str
    seq: int  # counts from 1 in its group, or between the two ranks of a message; 0 is unknown
    op: str
    shapes: tuple[tuple[int, ...], ...] = ()
    dtype: str = ""
    reduce: str = ""
    peer: int | None = None  # the root, or the other end of a send or recv
    tag: int = 0
    enqueued: bool = False  # the call returned at once and holds up the GPU's stream, as on NCCL
    asynchronous: bool = False
    origin: str = ""  # the library code that issued it, such as "DDP" or "backward"
    where: Frame | None = None
    guarded: bool = False  # the user's code reached it through an `if` on the rank
    position: str = ""  # see stages.position; empty for a cell's call
    gives_up_after: float | None = None  # seconds; it then raises an error that the script catches
    subject: str = ""  # the module that FSDP or ZeRO makes it for, or ZeRO's bucket
    route: int = 0  # the key of its way through the user's code; see `routes`
    drawn: Drawn = (0, 0)

    @property
    def arguments(self) -> tuple[object, ...]:
        """What two calls share if they ask for the same thing."""
        return self.op, self.shapes, self.dtype, self.reduce, self.peer

    @property
    def is_message(self) -> bool:
        """Whether it is between two ranks, and not for the whole group."""
        return self.op in MESSAGES

    @property
    def reduces(self) -> bool:
        """By its name, since torch 2.6 leaves `reduce` empty."""
        return "reduce" in self.op


class RankMemory(Record, frozen=True):
    """What a rank knows of its own memory. None means unknown, never zero."""

    resident: int | None = None  # host bytes
    gpu: str | None = None  # NVML's UUID, once the rank has touched CUDA
    allocated: int | None = None  # tensor bytes: on CUDA always, on CPU only while counted
    reserved: int | None = None
    peak: int | None = None
    limit: int | None = None


KERNEL = "this notebook's kernel"  # stands in place of its command


class GpuProcess(Record, frozen=True):
    pid: int
    used: int | None
    command: str | None = None  # None if the pid cannot be seen from here, as in a container
    rank: int | None = None  # set for our ranks and their children


class Gpu(Record, frozen=True):
    """One reading from NVML. `unavailable` gives the reason for each field that is None."""

    index: int
    uuid: str | None = None
    name: str | None = None
    total: int | None = None
    used: int | None = None
    free: int | None = None
    utilisation: int | None = None
    processes: tuple[GpuProcess, ...] | None = None
    unavailable: dict[str, str] = {}
    throttled: tuple[str, ...] = ()  # why its clock is lowered, as far as the driver says
    memory_utilisation: int | None = None  # a GPU that only waits for its peers has none
