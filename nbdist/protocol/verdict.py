"""The answer to "why did it break?", whether it came from a run, a log or the machine."""

from typing import Any, Literal

import msgspec

Outcome = Literal["ok", "failed", "hung", "suspect"]
Confidence = Literal["proven", "likely", "unknown"]


class Location(msgspec.Struct, frozen=True):
    file: str
    line: int


class Verdict(msgspec.Struct, frozen=True, kw_only=True):
    schema: int = 1
    outcome: Outcome
    cause: str | None = None
    confidence: Confidence = "proven"
    ranks: list[int] = []  # the ranks that caused it, first failure first; no others
    stage: str | None = None
    location: Location | None = None
    summary: str
    evidence: list[str] = []
    fixes: list[str] = []
    stages: list[str] = []
    also: "list[Verdict]" = []
    checked: list[str] = []  # of a live run: what was checked for silent faults, and what was not
    freed: bool = False  # of a hang: an interrupt has since got the ranks out of it

    def to_dict(self) -> dict[str, Any]:
        """The verdict as `--json` prints it."""
        fields: dict[str, Any] = msgspec.to_builtins(self)
        return fields
