"""The way through the user's code that leads to a collective, and the decisions on that way."""

from typing import Literal

from nbdist.protocol.events import Event, Note
from nbdist.protocol.records import Frame, Record

ROOT = "the model"  # the `subject` of a call that is for the outermost module

GuardKind = Literal[
    "if",  # the line is in the body of this `if`,
    "else",  # or in its other branch
    "loop",
    "break",  # an `if` that may jump past the line
    "continue",
    "return",
    "exit",
    "generate",  # a library's loop, which ends when the sequences do
    "callback",  # an `if` that tells a trainer to stop
]
Basis = Literal["rank", "data", "common"]  # "common": counters and settings, which ranks share


class Guard(Record, frozen=True):
    """A statement that decides whether a line is reached."""

    kind: GuardKind
    where: Frame
    basis: Basis  # what it seems to test
    loop: int = 0  # the line of the innermost loop around it, in its function


class Place(Record, frozen=True):
    """One of the user's frames."""

    where: Frame
    callee: str = ""  # the library's function that it calls, such as "state_dict"
    guards: tuple[Guard, ...] = ()  # in the order of their lines


Route = tuple[Place, ...]  # outermost first


class RouteTaken(Event, frozen=True):
    """Sent before the first collective whose `route` is this key."""

    key: int
    route: Route


class ConditionalModules(Note, frozen=True):
    """The model's modules that their parent's forward does not always call, by name."""

    guards: dict[str, Guard]
