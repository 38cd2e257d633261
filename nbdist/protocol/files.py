"""What a rank does with files, and what it loads from and saves to them."""

from typing import Literal

from nbdist.protocol.events import Event, Note
from nbdist.protocol.evidence import ErrorNote, Framework
from nbdist.protocol.records import Frame, Record

# `check` asks whether a path exists. `append` is any write that keeps what is there, and `publish`
# renames a finished file or folder into place.
Action = Literal["check", "list", "read", "append", "write", "publish", "mkdir", "delete"]
CHANGES = ("append", "write", "publish", "mkdir", "delete")


class Received(Record, frozen=True, array_like=True):
    """A collective or a recv that cannot have returned before some other rank had entered it."""

    lane: str  # a group, or one direction between two ranks
    seq: int
    mutual: bool  # every member waits for every other, as in a barrier or an all_reduce


class Moment(Record, frozen=True):
    """A place among one rank's collectives."""

    issued: dict[str, int]  # by lane
    received: tuple[Received, ...] = ()  # the last of each sort, newest first
    last_call: tuple[str, int] | None = None  # its group and its number

    def may_follow(self, other: "Moment") -> bool:
        """Whether word from another rank's moment can have arrived here, by any route."""
        for call in self.received:
            if other.issued.get(call.lane, 0) < call.seq:
                return True
            if call.mutual:  # the other had waited for this rank, and so for all that it had heard
                return False
        return False


class FileAccess(Event, frozen=True):
    action: Action
    path: str  # absolute
    where: Frame
    moment: Moment
    began: float  # by the monotonic clock, which the ranks of one machine share
    direct: bool = True  # the user's code made it, and not a library that the code called
    failed: bool = False  # it raised, or it was a check that found nothing
    tolerant: bool = False  # the script copes, whether or not the path exists
    waited: bool = False  # since its last collective, the rank took a lock or waited in a loop
    created: bool = False  # of mkdir: the folder was not there before
    known_folder: str = ""  # the innermost folder above the path that this rank made sure of
    pattern: str = ""  # of a listing: the paths that the script goes on to read
    decided_at: Frame | None = None  # of a change: a check of the path that all ranks may make


class LoadMissed(Note, frozen=True):
    """A load raised nothing, and left much of the model as it was."""

    model: str
    where: Frame | None
    position: str
    offered: int  # entries of the checkpoint
    matched: int
    missing: tuple[str, ...]  # the first few
    unexpected: tuple[str, ...]
    renamed: tuple[str, str] | None = None  # one tensor's name in the checkpoint and in the model
    nested_under: str | None = None  # the entry of the checkpoint that holds the weights


class LoadedAlone(Note, frozen=True):
    """A load under an `if` on the rank, into a model that was then sharded with nothing sent."""

    where: Frame | None
    scheme: str


class NeverInitialised(Note, frozen=True):
    """The model ran with tensors that nothing had written since their memory was allocated."""

    names: tuple[str, ...]  # the first few
    count: int
    only_buffers: bool
    allocator: str  # such as "to_empty()"
    where: Frame | None
    position: str


class ShardsSaved(Note, frozen=True):
    """A file got only this rank's part of some tensors. That is right if each rank saves one."""

    path: str
    where: Frame | None
    position: str
    step: int
    scheme: str  # what splits them, such as "FSDP"; empty if the tensors simply have no data
    parts: int  # how many ranks' files would make up the whole
    example: str  # a sentence about one of the tensors
    count: int
    total: int  # tensors in the file
    of_optimizer: bool = False
    direct: bool = True
    guarded: bool = False  # the user's code reached the save through an `if` on the rank


class BufferOverwritten(ErrorNote, frozen=True):
    """The tensor that autograd found modified is a buffer that DDP broadcasts."""

    name: str
    framework: Framework
