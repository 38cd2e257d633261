"""What ranks report of tensor and pipeline parallelism."""

from nbdist.protocol.events import Note
from nbdist.protocol.records import Frame


class TensorParallel(Note, frozen=True):
    """A module is split over this group. A later note on the group replaces it."""

    group: str
    shares_input: bool  # its plan takes the model's input to be the same on every member


class Microbatches(Note, frozen=True):
    """The rank has made a schedule for the pipeline in this group."""

    group: str
    count: int
    where: Frame | None


class SummedActivations(Note, frozen=True):
    """A forward adds up each sample's activations over this group, as a split layer does."""

    group: str
    where: Frame | None
