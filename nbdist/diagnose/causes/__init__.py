"""The catalogue of causes, shared by live runs, logs and the machine check.

To add a cause or a wording, edit its entry in the module of its group, then regenerate
docs/causes.md with `python -m nbdist.diagnose.causes.page > docs/causes.md`.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, get_args

from nbdist.diagnose.causes import (
    disagreement,
    files,
    launch,
    machine,
    memory,
    model,
    other,
    silent,
)
from nbdist.diagnose.causes.entry import Cause, Sign, Strength
from nbdist.diagnose.causes.phrase import occurrences, says, squash, unsquashed_index
from nbdist.diagnose.causes.victim_errors import ECHOES, NOT_ECHOES
from nbdist.errors import NbdistError
from nbdist.protocol.verdict import Confidence

__all__ = ["CAUSES", "Cause", "Recognition", "is_victim_error", "recognise", "silent_causes"]

CAUSES: dict[str, Cause] = {
    cause.id: cause
    for group in (memory, machine, launch, disagreement, model, files, silent, other)
    for cause in group.CAUSES
}


def silent_causes(names: str | Iterable[str]) -> tuple[str, ...]:
    """The values of `--ignore`, each of which may be a list with commas."""
    if isinstance(names, str):
        names = [names]
    ids = [part.strip() for name in names for part in str(name).split(",")]
    for name in ids:
        if name not in CAUSES:
            known = ", ".join(cause.id for cause in CAUSES.values() if cause.outcome != "failed")
            raise NbdistError(
                f"--ignore takes a verdict's cause, not {name!r}. Use one of {known}."
            )
    return tuple(dict.fromkeys(ids))


class Recognition(NamedTuple):
    cause: str
    confidence: Confidence
    words: str  # the part of the text that was recognised
    fixes: tuple[str, ...]  # the fix for these very words, if any, then the general ones


class Sighting(NamedTuple):
    """A sign, and the span of squashed text that shows it."""

    cause: Cause
    sign: Sign
    start: int
    end: int
    phrase: str

    @property
    def weight(self) -> tuple[int, int]:
        """Proof beats likelihood, and a longer phrase beats a vaguer one."""
        return get_args(Strength)[::-1].index(self.sign.strength), len(self.phrase)

    @property
    def fixes(self) -> tuple[str, ...]:
        if self.sign.fix:
            return (self.sign.fix, *self.cause.fixes)
        return self.cause.fixes


def sightings(squashed: str) -> Iterator[Sighting]:
    """Every sign in squashed text, clues included, before `unless` is applied."""
    for cause in CAUSES.values():
        for sign in cause.signs:
            for phrase in sign.phrases:
                for start, end in occurrences(phrase, squashed):
                    yield Sighting(cause, sign, start, end, phrase)


def strongest(seen: Iterable[Sighting]) -> Sighting | None:
    """The sighting that says most about one message. Clues say nothing by themselves."""
    signs = [sighting for sighting in seen if sighting.sign.strength != "clue"]
    symptoms = {symptom for sighting in signs for symptom in sighting.cause.explains}
    return max(signs, key=lambda sign: (sign.cause.id not in symptoms, sign.weight), default=None)


def recognise(text: str) -> Recognition | None:
    """The cause that an exception's `Type: message`, or a piece of output, names by its words."""
    squashed = squash(text)
    best = strongest(seen for seen in sightings(squashed) if not says(squashed, *seen.sign.unless))
    if best is None:
        return None
    words = text[unsquashed_index(text, best.start) : unsquashed_index(text, best.end - 1) + 1]
    confidence: Confidence = "proven" if best.sign.strength == "proven" else "likely"
    return Recognition(best.cause.id, confidence, words, best.fixes)


def is_victim_error(text: str) -> bool:
    """Whether this is what a rank says when another one has died or given up."""
    squashed = squash(text)
    return says(squashed, *ECHOES) and not says(squashed, *NOT_ECHOES)
