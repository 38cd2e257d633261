"""One rank's failure, as the rules see it, and what a rule makes of it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

from nbdist.diagnose.causes import Recognition, is_victim_error, recognise
from nbdist.protocol.evidence import ErrorNote, Framework, TensorFacts, error_key
from nbdist.protocol.records import Error, Frame, innermost_user_frame
from nbdist.protocol.verdict import Confidence
from nbdist.state import RankState, RunState

SomeNote = TypeVar("SomeNote", bound=ErrorNote)

OUTPUT_LINES = 60

# The judge looks at a failed run again ten times a second.
recognised = lru_cache(maxsize=512)(recognise)
is_victims_text = lru_cache(maxsize=512)(is_victim_error)


@dataclass(frozen=True)
class Case:
    state: RunState
    rank: RankState
    error: Error | None  # None if the rank died without one
    stage: str
    aftermath: str | None = None  # what became of the error, if it did not simply end the script

    @property
    def text(self) -> str:
        if self.error is None:
            return ""
        return text_of(self.error)

    @property
    def headline(self) -> str:
        """The first line of `Type: message`."""
        line = self.text.strip().partition("\n")[0].removesuffix(":")
        if len(line) <= 300:
            return line
        return line[:300] + "…"

    @property
    def frames(self) -> tuple[Frame, ...]:
        if self.error is None:
            return ()
        return self.error.frames

    @property
    def where(self) -> Frame | None:
        if self.error is None:
            return self.rank.where
        return innermost_user_frame(self.frames)

    @property
    def output(self) -> str:
        """The rank's last lines, where native code says what no exception does."""
        return "\n".join(self.rank.output.lines()[-OUTPUT_LINES:])

    @property
    def framework(self) -> Framework:
        if self.passes("/transformers/trainer.py"):
            return "trainer"
        return "torch"

    @property
    def sharded(self) -> bool:
        return any(stage.wrapper in ("fsdp", "deepspeed") for stage in self.rank.stages)

    def passes(self, file: str) -> bool:
        return any(file in frame.file for frame in self.frames)

    @property
    def known(self) -> Recognition | None:
        """What the catalogue makes of the error's words."""
        return recognised(self.text)

    def reads_as(self, *causes: str) -> bool:
        return self.known is not None and self.known.cause in causes

    def note(self, kind: type[SomeNote]) -> SomeNote | None:
        """What a probe found out about this very error."""
        key = self.error and error_key(self.error.type, self.error.message)
        return next((note for note in reversed(self.rank.noted(kind)) if note.about == key), None)


@dataclass(frozen=True)
class Explanation:
    """Ranks whose explanations have the same cause and kind share a verdict."""

    cause: str
    what_happened: str  # the summary after its subject, in the past tense: "ran out of memory."
    evidence: Sequence[str] = ()
    fixes: Sequence[str] = ()  # by default, the catalogue's
    confidence: Confidence = "proven"
    ranks: Sequence[int] | None = None  # the culprits, if they are not the ranks that failed
    where: Frame | None = None
    kind: object = None


Rule = Callable[[Case], Explanation | None]


def text_of(error: Error) -> str:
    return f"{error.type}: {error.message}"


def chain(error: Error | None) -> Iterator[Error]:
    """The error, then what led to it."""
    while error is not None:
        yield error
        error = error.cause


def describe_tensor(tensor: TensorFacts) -> str:
    return f"`{tensor.name}` is {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
