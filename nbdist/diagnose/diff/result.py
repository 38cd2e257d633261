"""What a comparison of two runs finds."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Difference:
    """None stands for a setting that one run lacks."""

    section: str
    name: str
    a: str | None
    b: str | None
    patch: str = ""  # a file's unified diff; `a` and `b` then have only the changed lines

    @property
    def what(self) -> str:
        return f"{self.section}: {self.name}"


@dataclass(frozen=True)
class Parting:
    """The first step at which one measure differs. Its values are those of its first rank."""

    measure: str
    step: int
    ranks: list[int]  # empty if only the means over the ranks can be compared
    a: str
    b: str
    agreed_at: int | None  # the last step before it that both runs have kept


Curve = dict[int, float]  # the mean over the ranks, by step


@dataclass(frozen=True)
class Diff:
    causes: list[Difference]  # in how the runs were set up, the likeliest first
    effects: list[Difference]  # in their steps, and in how they ended
    partings: list[Parting]  # the earliest first
    far_apart: str | None  # a sentence on where the losses differ by more than data explain
    notes: list[str]  # what was compared and how closely, and what could not be
    runs: tuple[str, str]  # a line on each
    curves: dict[str, tuple[Curve, Curve]] = field(repr=False)  # by measure

    @property
    def differences(self) -> list[Difference]:
        return [*self.causes, *self.effects]

    @property
    def same(self) -> bool:
        return not self.differences

    @property
    def first_step(self) -> int | None:
        return min((parting.step for parting in self.partings), default=None)

    @property
    def ranks(self) -> list[int]:
        """One rank's other loss changes the gradient norm of all, so only the first counts."""
        return next((parting.ranks for parting in self.partings), [])

    def to_dict(self) -> dict[str, Any]:
        """As `nbdist diff --json` prints it."""
        return {
            "schema": 1,
            "same": self.same,
            "first_step": self.first_step,
            "ranks": self.ranks,
            "differences": [{"what": d.what, "a": d.a, "b": d.b} for d in self.differences],
        }
