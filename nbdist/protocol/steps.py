"""The record of each optimizer step. The timeline and the checks of a whole run all read it."""

from typing import Literal

from nbdist.protocol.events import Event
from nbdist.protocol.records import Frame, Record

FINGERPRINT_MODULUS = 65521  # that of Adler-32


class StepTimes(Record, frozen=True, array_like=True, gc=False):
    """In seconds, without pauses. On a GPU they are the GPU's, from CUDA events."""

    total: float  # what the parts leave over went to forwards without gradients
    data: float | None  # until the forward; None if that was not seen, and then counted with it
    forward: float
    backward: float
    optimizer: float
    waiting: float  # for other ranks, in any of the above, which do not include it
    descheduled: float  # the script was ready to run, and the machine had no free core


class Spike(Record, frozen=True, array_like=True):
    usual: float  # the median of the latest losses
    samples: tuple[int, ...] | None  # indices into the dataset


class Change(Record, frozen=True, array_like=True):
    """Something that the script did before a step, and that may make replicas differ."""

    kind: Literal["bypass", "load", "optimizer load", "plateau", "unfrozen", "added", "cleared"]
    step: int
    where: Frame | None
    name: str = ""  # of a parameter


class ReplicaReading(Record, frozen=True, array_like=True):
    """What must be equal on the ranks of `group` after their `update`-th step on one model."""

    group: str
    update: int
    layout: int  # of the parameters that were sampled; only equal layouts can be compared
    weights: int | None  # a fingerprint of the sample; None if they are sharded
    averaged: bool  # gradients were exchanged after the last backward
    clipped: bool = False
    changes: tuple[Change, ...] = ()


class StepRecord(Record, frozen=True, array_like=True):
    """None is unknown."""

    step: int
    backwards: int
    loss: float | None = None
    grad_norm: float | None = None
    lr: float | None = None
    peak_bytes: int | None = None  # so far
    input_size: int | None = None  # elements of each forward's largest input, added up
    times: StepTimes | None = None
    spike: Spike | None = None
    replica: ReplicaReading | None = None
    sample_count: int | None = None
    # Fingerprints are sums over the samples, so those of the ranks add up to the global batch's.
    input_fingerprint: int | None = None
    index_fingerprint: int | None = None  # of the indices into the dataset

    @property
    def seconds(self) -> float | None:
        return None if self.times is None else self.times.total


class WithoutGradient(Record, frozen=True):
    """Trainable parameters of an optimizer whose gradient has been None or zero for long."""

    steps: int  # of that optimizer, with a learning rate above 0
    count: int
    total: int
    share: float  # of its trainable elements
    names: tuple[str, ...]  # the first few, adapters first
    adapter: bool
    all_none: bool
    had_gradient: bool = False  # earlier; then `adapter` is true only if no adapter has one now


class LeftOut(Record, frozen=True):
    """Parameters that were unfrozen or made during the run, and that no optimizer holds."""

    step: int  # at which that was clear
    count: int
    names: tuple[str, ...]  # the first few


class Discarded(Record, frozen=True):
    """Backwards whose gradients zero_grad() cleared before any step."""

    steps: int  # in which that happened
    backwards: int
    first_step: int
    where: Frame | None
    new_batch: bool  # a DataLoader gave another batch before the next backward
    reads_gradients: bool  # the source mentions `.grad`
    sets_gradients: bool  # and assigns to it


class Rounding(Record, frozen=True):
    """How many sampled half-precision weights with a gradient a step really changed."""

    dtype: str
    lr: float
    steps: int
    sampled: int
    changed: int


class Schedule(Record, frozen=True):
    name: str
    made_at: Frame | None
    calls: int  # of its step()
    steps: int  # of its optimizer
    prepared: bool  # by accelerate, as far as can be told


class Learning(Record, frozen=True):
    """What a rank has seen of its updates so far. A later one replaces it."""

    steps: int
    without_gradient: WithoutGradient | None = None
    discarded: Discarded | None = None
    rounding: Rounding | None = None
    schedule: Schedule | None = None
    reads_gradients: bool = True  # False under DeepSpeed, which keeps them to itself
    left_out: LeftOut | None = None


class FinalWeights(Record, frozen=True):
    """All the trained replicas at the end, if nothing has changed them since the last step."""

    group: str
    update: int
    checksums: dict[str, int]


class Steps(Event, frozen=True):
    """What is new since the rank's last report."""

    records: tuple[StepRecord, ...]
    lines: tuple[Frame, ...] = ()  # where the script was at a few moments, unless it was waiting
    marks: tuple[tuple[int, str], ...] = ()  # "eval" or "save", with the step that it came after
    learning: Learning | None = None
    final: FinalWeights | None = None
    resumed_at: int = 0  # the trainer's own count of steps before this run's first
