"""What nbdist uses of a dump of torch's flight recorder. The fields have torch's names."""

from typing import Annotated

import msgspec

from nbdist.protocol.records import Record

Name = Annotated[str, msgspec.Meta(max_length=256)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Shape = Annotated[tuple[Count, ...], msgspec.Meta(max_length=64)]
StackEntry = tuple[str, int, str]  # the file, the line and the function


class GroupConfig(Record, frozen=True):
    ranks: str = ""  # as "[0, 1]"; gloo leaves it empty


class Entry(Record, frozen=True):
    process_group: tuple[Name, Name]  # its name, and what it is for
    collective_seq_id: Count
    profiling_name: Name  # as "nccl:all_reduce", or "nccl:send 0->1"
    p2p_seq_id: Count = 0
    input_sizes: tuple[Shape, ...] = ()
    output_sizes: tuple[Shape, ...] = ()
    input_dtypes: tuple[Name, ...] = ()
    state: Name = ""
    retired: bool = False
    time_created_ns: Count = 0
    thread_name: Name = ""
    stack: int = 0  # ours: its place in `Dump.stacks`

    @property
    def has_ended(self) -> bool:
        """On gloo, that may have been in a timeout or another error."""
        return self.retired or self.state == "completed"


class Dump(Record, frozen=True):
    groups: dict[str, GroupConfig]  # by name
    entries: list[Entry]  # oldest first
    stacks: list[tuple[StackEntry, ...]]  # each outermost first
