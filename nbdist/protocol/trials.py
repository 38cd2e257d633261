"""What passes between the kernel and the ranks of a trial."""

from collections.abc import Iterable

from nbdist.protocol.events import Note
from nbdist.protocol.memory import OutOfMemory
from nbdist.protocol.records import Error, Record

TRIAL_STEPS = 2  # the first optimizer step creates state, so the second peaks higher
EDITS_VARIABLE = "NBDIST_CONFIG_EDITS"  # as JSON: each config's path, and a list of `Edit`
LEFT_TO_OTHERS = 0.1  # of what others hold of a GPU, so that they can grow
WITHIN_WHAT_IS_FREE = "so the search stays within what is free, less a margin for it to grow."


class Usage(Record, frozen=True):
    """One rank's memory in one trial. None means unknown."""

    peak: int | None
    limit: int | None  # the rank's own, or less if its GPU has less room
    profile: tuple[int, ...] = ()  # live bytes at each point of the run, if they were recorded
    all_of_the_gpu: bool = False  # the limit is all that the GPU has room for
    requested: int | None = None  # all that it allocated, freed since or not, and not rounded


class CellTrial(Record, frozen=True):
    """How a cell went on one rank. It has no error if the rank only gave up with another."""

    usage: Usage
    error: Error | None = None
    out_of_memory: bool = False
    stage: str | None = None
    held: OutOfMemory | None = None
    not_restored: tuple[str, ...] = ()  # a sentence on each thing that the cell leaves changed


class BatchSize(Note, frozen=True):
    """Of a rank that ran out of memory, by the name that a search would find it under."""

    name: str
    value: int


class FilesRead(Record, frozen=True):
    """The user's files that a trial has read, but for the script itself."""

    opened: tuple[str, ...] = ()
    imported: tuple[str, ...] = ()


class Edit(Record, frozen=True):
    """Other bytes for a part of a config file."""

    start: int
    end: int
    content: bytes


def edited(content: bytes, edits: Iterable[Edit]) -> bytes:
    """From the end, so that the earlier positions stay true. A YAML alias repeats its anchor's."""
    for edit in sorted(set(edits), key=lambda edit: -edit.start):
        content = content[: edit.start] + edit.content + content[edit.end :]
    return content
