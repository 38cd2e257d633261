"""Between a notebook and the process that keeps a detached or held run. None of it is stored."""

from typing import Any

import msgspec

from nbdist.protocol.records import Error, Record


class Call(Record, frozen=True):
    """Of a method of the run's `LiveCore`. The first is "hello", with a `Visitor`."""

    id: int
    name: str
    arguments: dict[str, Any]


class Visitor(Record, frozen=True):
    run: str  # the id in the recording's header
    version: str
    who: str  # for a second notebook's message
    drives: bool  # if no other does


class News(msgspec.Struct, frozen=True, tag=True):
    pass


class Update(News, frozen=True):
    entries: bytes  # as in a recording's block
    now: float
    pause_id: int


class Launched(News, frozen=True):
    """Comes before any update that it applies to."""

    spec: bytes  # a LaunchSpec
    secrets: list[str]


class History(News, frozen=True):
    recording: bytes  # up to the first update


class Progressed(News, frozen=True):
    call: int
    value: Any


class Returned(News, frozen=True):
    call: int
    value: Any = None
    problem: str | None = None


class SentReply(Record, frozen=True):
    output: str
    dropped: int  # lines before that
    displays: list[dict[str, Any]]
    answered: bool
    value: Any
    error: Error | None
    caveat: str | None


class SentRequest(Record, frozen=True):
    id: int
    pending: list[int]
    replies: dict[int, SentReply]


def driven_by(other: str) -> str:
    return (
        f"Another notebook drives this run ({other}), so this one can only watch it until that "
        "kernel is shut down or restarted."
    )
