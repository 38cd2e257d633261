"""Breakpoints, and what a rank says when it comes to one."""

import os.path
from collections.abc import Iterable
from typing import Literal

from nbdist.common.wording import name_ranks
from nbdist.protocol.records import Record

Kind = Literal["line", "step", "eval", "save", "spike", "suspect"]
LineMode = Literal["over", "into", "out"]

# Seconds for which a rank may run on to where another has stopped, if the breakpoint is its own
# too, and otherwise. After that it stops wherever it can.
CATCH_UP_WITH_OWN = 20.0
CATCH_UP = 3.0


class Line(Record, frozen=True):
    """The first line of a statement."""

    file: str
    line: int


class Breakpoint(Record, frozen=True):
    number: int
    kind: Kind
    line: Line | None = None
    step: int | None = None  # None is every step
    condition: str | None = None
    ranks: tuple[int, ...] | None = None  # None is all

    @property
    def where(self) -> str:
        if self.line is not None:
            return f"{os.path.basename(self.line.file)}:{self.line.line}"  # noqa: PTH119
        if self.step is not None:
            return f"step:{self.step}"
        return self.kind

    def __str__(self) -> str:
        text = f"Breakpoint {self.number} at {self.where}"
        if self.ranks is not None:
            text += f" on {name_ranks(self.ranks)}"
        if self.condition is not None:
            text += f" if {self.condition}"
        return text

    def applies_to(self, rank: int) -> bool:
        return self.ranks is None or rank in self.ranks


def breakpoints_text(points: Iterable[Breakpoint]) -> str:
    return "\n".join(map(str, points)) or "No breakpoint is set."


class Hit(Record, frozen=True):
    """A rank's stop at a breakpoint. `step` and `passes` let the others stop at the same moment."""

    number: int
    where: str
    step: int  # optimizer steps so far
    passes: int  # how often the rank has come to this place since the last of them
    detail: str = ""
