"""The figures in the allocator's out-of-memory error, and who is to blame by them."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from nbdist.common.units import size
from nbdist.diagnose.causes.phrase import squash
from nbdist.protocol.devices import CUDA_CONTEXT_BYTES

# The share of a GPU that other processes must hold to be blamed, and that leaves no doubt.
BLAMED, SURELY = 0.2, 0.5
FRAGMENTED = 0.1  # of the capacity lies unused in torch's cache

_IN_OPTIMIZER = re.compile(
    r"torch/optim/\w+\.py:(?:wrapper|step|_init_group|_\w+_tensor_\w+)$|deepspeed/runtime/.*:step$"
)
_IN_CLOSURE = re.compile(r":(?:\w*closure|training_step|forward|_call_impl|backward)$")

_UNITS = {"bytes": 1, "b": 1, "kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40, "pib": 2**50}
_AMOUNT = rf"(\d{{1,20}}(?:\.\d{{0,4}})?)({'|'.join(_UNITS)})"


class AllocatorError(NamedTuple):
    """In bytes. None where this version of torch does not say, or the text is cut off."""

    gpu: int | None
    wanted: int | None
    total: int | None
    free: int | None
    allocated: int | None
    unused: int | None  # in torch's cache
    process: int | None  # all that this process holds, with its context
    listed: tuple[int, ...]  # what each process that is named by its pid holds

    @property
    def own(self) -> int | None:
        """`process`, or the best guess at it."""
        if self.process is not None or self.allocated is None:
            return self.process
        reserved = self.allocated + (self.unused or 0)
        # In a container this process is listed among the others, under its pid on the host.
        alike = [held for held in self.listed if held >= reserved > held / 2]
        return min(alike, default=reserved + CUDA_CONTEXT_BYTES)


def parse_allocator_error(message: str) -> AllocatorError:
    """Every wording since torch 1.0, however a log has wrapped it."""
    text = squash(message).partition("triedtoallocate")[2].partition("triedtoallocate")[0][:1500]
    gpu = re.search(r"gpu(\d{1,3})[;h]", text)
    allocated = amount(text, "@isallocatedbypytorch", "@alreadyallocated")
    unused = amount(text, "@isreservedbypytorch", "@cached")
    if (reserved := amount(text, "@reservedintotal")) is not None:
        allocated = allocated or 0
        unused = reserved - allocated
    process = amount(text, "thisprocesshas@memoryinuse")
    if process is not None and process >= 2**50:  # WSL reports 17179869184 GiB
        process = None
    return AllocatorError(
        gpu=int(gpu[1]) if gpu else None,
        wanted=amount(text, "^@"),
        total=amount(text, "totalcapaci?tyof@", "@totalcapacity"),
        free=amount(text, "ofwhich@isfree", ";@free"),
        allocated=allocated,
        unused=unused,
        process=process,
        listed=tuple(_bytes(*found) for found in re.findall(rf"process\d+has{_AMOUNT}", text)),
    )


def amount(squashed: str, *patterns: str) -> int | None:
    """The size that stands in place of the `@` in the first pattern that matches."""
    for pattern in patterns:
        if found := re.search(pattern.replace("@", _AMOUNT), squashed):
            return _bytes(*found.groups())
    return None


def _bytes(number: str, unit: str) -> int:
    return int(float(number) * _UNITS[unit])


def others_hold_much(others: float, total: float) -> bool:
    """If so, they are the cause, unless the run would not fit an empty GPU either."""
    return others >= BLAMED * total


def in_optimizer_step(stack: Iterable[str]) -> bool:
    """By each frame's `file:function`, from the outermost. A step may call the model back."""
    inside = False
    for place in stack:
        inside = (inside or bool(_IN_OPTIMIZER.search(place))) and not _IN_CLOSURE.search(place)
    return inside


def is_fragmented(unused: float, capacity: float) -> bool:
    return unused >= FRAGMENTED * capacity


def fragmentation_fixes(unused: float, *, expandable: bool, in_optimizer: bool) -> list[str]:
    changes = []
    if not expandable:
        changes.append("Launch with `--env PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`")
    if not in_optimizer:
        changes.append("Pad batches to a few lengths, so that blocks are reused")
    return [
        f"{text}: that recovers up to {size(unused)} lost to fragmentation." for text in changes
    ]
