"""What ranks say about their memory."""

from typing import Literal

from nbdist.protocol.evidence import ErrorNote
from nbdist.protocol.records import Frame, Record

Part = Literal[
    "frozen parameters",
    "trainable parameters",
    "gradients",
    "optimizer state",
    "DDP and FSDP buffers",
    "activations",
    "temporaries",
    "activations and temporaries",  # without tracking, which cannot tell them apart
    "other tensors",
    "workspaces and rounding",  # on CUDA: what the allocator has beyond the tensors
]


class Holding(Record, frozen=True):
    """The bytes of one part in one module. Small modules are counted with their parents."""

    module: tuple[str, ...]
    part: Part
    size: int


class LargeTensor(Record, frozen=True):
    """Alike tensors that one line made."""

    size: int  # of each
    count: int
    shape: tuple[int, ...]
    dtype: str
    part: Part
    owner: str  # the first one's parameter or module
    made_at: Frame | None


class Breakdown(Record, frozen=True):
    """A rank's tensors at one moment."""

    position: str  # see stages.position
    parts: dict[Part, int]
    holdings: tuple[Holding, ...] = ()
    largest: tuple[LargeTensor, ...] = ()

    @property
    def total(self) -> int:
        return sum(self.parts.values())

    def of(self, *parts: Part) -> int:
        return sum(self.parts.get(part, 0) for part in parts)


class Growth(Record, frozen=True):
    """Memory that has grown step after step, and still does."""

    size: int
    steps: int
    made_at: Frame | None = None
    kept_at: Frame | None = None
    graph: bool = False  # what is kept drags its autograd graph along


class Allocator(Record, frozen=True):
    """torch's CUDA allocator, on the GPU that the rank uses most."""

    gpu: str  # NVML's UUID
    allocated: int
    reserved: int
    fragmented: int  # free, but in segments that are partly in use
    expandable: bool
    rounding: int = 0  # what it has handed out beyond what was asked for


class RankReport(Record, frozen=True):
    now: Breakdown
    tracked: bool
    limit: int | None = None
    peak_bytes: int | None = None
    peak: Breakdown | None = None
    stages: tuple[Breakdown, ...] = ()  # at the end of each
    growth: Growth | None = None
    allocator: Allocator | None = None


class ModelFootprint(Record, frozen=True):
    """What a rank's model is made of, as far as it got. Sizes are this rank's bytes."""

    weights: int
    in_fp32: int
    trainable: int
    moments: int | None  # tensors of optimizer state for each weight; None before any optimizer
    blocks: int  # repeated layers
    largest_unit: int  # the most that FSDP would gather at once
    replicated: bool
    sharded: bool
    checkpointed: bool


class OutOfMemory(ErrorNote, frozen=True):
    """What the rank held when it ran out of memory."""

    held: Breakdown
    build: ModelFootprint
    growth: Growth | None = None
    allocator: Allocator | None = None
    candidates: tuple[str, ...] = ()  # the GPUs that the error may be about, the likeliest first
