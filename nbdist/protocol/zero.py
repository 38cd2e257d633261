"""What ranks report about DeepSpeed's engine."""

from nbdist.protocol.events import Note

ZERO = "ZeRO"  # the origin of the collectives that ZeRO makes by itself, in every step

# Origins too: the calls of a script that communicate, so that every rank has to make them.
GATHER = "GatheredParameters"
ALL_RANK_CALLS = (GATHER, "save_checkpoint", "load_checkpoint", "save_16bit_model")


class SkippedStep(Note, frozen=True):
    """The engine counted a step, but left the weights alone: the gradients were not finite."""

    step: int
    scaled: bool  # the loss is scaled for fp16, so this is to be expected now and then


class GradientBucket(Note, frozen=True):
    """The modules whose gradients ZeRO reduces in the collectives with this `subject`."""

    subject: str
    modules: tuple[str, ...]


class LeftOrder(Note, frozen=True):
    """A forward under ZeRO-3 skipped these modules, or ran them, unlike the forwards before it."""

    modules: tuple[str, ...]
    skipped: bool
