"""What ranks report of their first steps, and of numbers that are not finite."""

from typing import Literal

from nbdist.protocol.events import Note
from nbdist.protocol.records import Frame, Record

LOADED_STATE = "state=loaded"  # in the `settings` of a first step, if the optimizer had a state


class BatchFingerprint(Record, frozen=True, array_like=True):
    """Fingerprints of what led to one backward. None where nothing could be seen."""

    inputs: int | None
    loss: int | None
    random: bool  # the forward drew random numbers, so equal inputs may give different losses
    targets: int | None = None  # read only then, and only from torch's own losses


class Update(Record, frozen=True, array_like=True):
    """One optimizer step, or one change of the weights by hand."""

    checksums: bytes  # an int64 for each of `FirstSteps.names`, after the update
    backwards: int = 0  # since the last update
    settings: str = ""  # the optimizer's class and hyperparameters
    retuned: bool = False  # they are not those of its last step, or those that it was made with
    edited_weights: bool = False  # they changed between the last step and this one
    edited_gradients: bool = False  # they changed between backward and the step
    averaged: bool = False  # gradients were exchanged for it


class UnupdatedParameters(Record, frozen=True):
    """Parameters that get gradients and are never updated."""

    reason: Literal["left out", "stale", "never stepped", "no gradients"]
    count: int
    total: int  # of the tensors that get gradients
    names: tuple[str, ...]  # the first few
    optimizer: Frame | None = None  # where it was made
    later_stages: tuple[str, ...] = ()  # those that changed the model after that


class Lines(Record, frozen=True):
    """The user's lines that a verdict may point at."""

    forward: Frame | None = None
    backward: Frame | None = None
    step: Frame | None = None
    optimizer: Frame | None = None  # makes it
    bypass: Frame | None = None  # calls the module inside a DDP wrapper
    loader: Frame | None = None  # makes the DataLoader
    averaging: Frame | None = None  # exchanges gradients by hand
    # The rest are read from the source, and set only where a single line fits.
    no_sync: Frame | None = None
    addition: Frame | None = None  # makes or unfreezes a parameter that the wrapper leaves out
    seed: Frame | None = None
    tuning: Frame | None = None  # changes the optimizer's settings according to the rank
    retuning: Frame | None = None  # changes the learning rate during training
    editing: Frame | None = None  # changes weights or gradients in place
    unwrapping: Frame | None = None  # gives the wrapper's name to the module inside it
    checkpointing: Frame | None = None  # turns gradient checkpointing on
    detaching: Frame | None = None  # cuts the graph
    disabling: Frame | None = None  # merges an adapter, or switches it off
    precision: Frame | None = None  # makes the weights half precision
    skipping: Frame | None = None  # calls step() according to the rank


class FirstSteps(Note, frozen=True):
    """All that a rank has seen of its first steps. A later one replaces it."""

    final: bool  # False while the rank is only paused among them
    replicas: str  # the key of the group whose ranks train the same model; empty if there is none
    wrapper: str  # "DDP", "FSDP", the name of another class, or empty
    joined: bool  # gradients, weights or activations passed between it and another rank
    tunes_inputs: bool  # it optimises the inputs of a model that stays as it is
    shares_batch: bool  # its replicas may split one batch between them, inside the model
    may_average: bool  # the source seems to average weights, which has not happened yet
    averages_weights: bool  # weights were seen to pass between ranks, as in local SGD
    names: str  # one a line: the parameters that must be equal on its replicas
    unsynced: dict[str, tuple[int, ...]]  # the shapes of those whose gradients are not averaged
    start: int  # a fingerprint of them at first; if none, of those ahead of the split layers
    updates: tuple[Update, ...]
    feeds: tuple[BatchFingerprint, ...]
    sampler: str  # of the DataLoader, if there is one
    neglect: UnupdatedParameters | None
    lines: Lines


class NonFinite(Note, frozen=True):
    """A NaN or inf that was on this rank before any exchange of gradients."""

    backward: int  # counts from 1
    step: int  # optimizer steps before it
    what: Literal["loss", "gradient", "weights"]
    value: Literal["NaN", "inf"]
    where: Frame | None
    position: str
    harm: str = ""  # what came of it; empty if the script or its scaler dropped it


class NonFiniteOrigin(Record, frozen=True):
    """The first operation that turned finite numbers into NaN or inf."""

    value: Literal["NaN", "inf"]
    operation: str
    module: str  # as in `blocks.1.attention (Attention)`; empty outside any module
    where: Frame | None
    in_backward: bool = False  # then `module` and `where` are of the forward operation
    came_in: bool = False  # the operation did not make it, but is the first to be given it
