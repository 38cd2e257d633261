"""What passes between the kernel and the ranks of a trial."""

from nbdist.protocol.records import Error, Record

LEFT_TO_OTHERS = 0.1  # of what others hold of a GPU, so that they can grow
WITHIN_WHAT_IS_FREE = "so the search stays within what is free, less a margin for it to grow."


class Usage(Record, frozen=True):
    """One rank's memory in one trial. None means unknown."""

    peak: int | None
    limit: int | None  # the rank's own, or less if its GPU has less room
    profile: tuple[int, ...] = ()  # live bytes at each point of the run, if they were recorded
    all_of_the_gpu: bool = False  # the limit is all that the GPU has room for


class CellTrial(Record, frozen=True):
    """How a cell went on one rank. It has no error if the rank only gave up with another."""

    usage: Usage
    error: Error | None = None
    out_of_memory: bool = False
    stage: str | None = None


class ModelFootprint(Record, frozen=True):
    """What a rank's model is made of, as far as it got. Sizes are this rank's bytes."""

    weights: int
    in_fp32: int
    trainable: int
    held: int  # the weights, gradients and optimizer state that exist by now
    moments: int | None  # tensors of optimizer state for each weight; None before any optimizer
    blocks: int  # repeated layers
    largest_unit: int  # the most that FSDP would gather at once
    replicated: bool
    sharded: bool
    checkpointed: bool
