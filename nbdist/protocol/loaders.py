"""What ranks report of the data that they train on."""

from nbdist.protocol.events import Note
from nbdist.protocol.records import Frame, Record

HEAD = 32  # rows at the start of an epoch that stand for its order
SAMPLED_ROWS = 2048  # about this many rows of a dataset are followed, however large it is
EPOCHS_PER_LOADER = 4

ACCELERATE = "accelerator.prepare()"  # the name of the sampler that stands for its sharding
SUBSET = "Subset"


def stride_for(size: int) -> int:
    """Ranks follow the rows whose index is a multiple of this. It is odd, unlike world sizes."""
    return (size // SAMPLED_ROWS) | 1


class Sampler(Record, frozen=True):
    """One of the objects that choose a loader's rows: a sampler, Subset or iterable dataset."""

    name: str
    shards: int | None = None  # it says that it yields one of this many parts
    library: bool = False  # it does as it says, since its code is not the user's
    shuffles: bool = False
    repeats: bool = False  # it draws by weight, with replacement, or each row several times
    seed: int | None = None
    epoch: int | None = None  # as set_epoch left it; None if it has no such method
    where: Frame | None = None  # makes it


class Dataset(Record, frozen=True):
    length: int
    size: int  # of the dataset inside, if this is a Subset. Rows are indices into that one.
    selection: int | None = None  # a fingerprint of the Subset's indices
    contents: int | None = None  # of a few rows, and of its settings
    readable: bool = False  # the rows are in that fingerprint
    order: tuple[int, int] | None = None  # fingerprints of all rows: sorted, and as they come


class WorkerOutput(Record, frozen=True):
    """Fingerprints of what one worker's copy of an iterable dataset yielded first."""

    batches: tuple[int, ...]
    rows: tuple[int, ...]


class Loader(Record, frozen=True):
    where: Frame | None  # makes it
    samplers: tuple[Sampler, ...]  # the outermost first
    dataset: Dataset | None  # None for an iterable one
    rank_slice: Frame | None = None  # where the source takes a part of the data by the rank
    persistent_workers: bool = False


class Epoch(Note, frozen=True):
    """One pass over a loader whose batches are trained on. A later note on it replaces it."""

    loader: Loader
    number: int  # counts from 1, for the loaders that are made at one line
    loop: Frame | None  # iterates over it
    complete: bool
    batches: int
    rows: int
    head: tuple[int, ...]  # the first rows, or their fingerprints
    step: int  # optimizer steps at the time of this note
    optimizers: int  # how many have stepped, which tells one training run from the next
    sampled: bytes = b""  # a byte for each row that is followed: 1 if it was drawn
    repeated: int = 0  # draws of those rows after their first, but for the last batch's
    workers: tuple[WorkerOutput, ...] = ()


class ShortBatch(Note, frozen=True):
    """A loader has handed out a batch with fewer rows than its first."""

    rows: int
    usual: int
    loader: Frame | None
    number: int  # counts the batches of all the rank's loaders
