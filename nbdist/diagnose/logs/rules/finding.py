"""One thing that went wrong in a run, and how directly the log shows it."""

from dataclasses import dataclass, field
from enum import IntEnum

from nbdist.diagnose.logs.text.syntax import Frame
from nbdist.protocol.verdict import Outcome

UNKNOWN = "insufficient-evidence"
# A rank's death or delay produces these on the other ranks.
AFTERMATH = frozenset(
    {"collective-timeout", "nccl-transport", "rendezvous-failed", "external-signal", "native-crash"}
)


class Priority(IntEnum):
    """How directly a finding shows what ended the run. The lowest leads the verdict."""

    SPECIFIC = 0  # an error that only its own cause produces
    ERROR = 1  # an error that an earlier one may have produced
    LOOSE = 2  # a complaint outside any exception, which the run may have survived
    EXIT = 3  # a signal, and nothing more
    VAGUE = 4  # a catch-all error
    WARNING = 5  # a warning that foretells a failure
    UNEXPLAINED = 6  # a failure that names no cause
    CLUE = 7  # harmless, unless it explains one of the above


@dataclass
class Finding:
    cause: str
    standing: Priority
    lines: list[int]  # the indices of the lines to quote, the main one first
    proven: bool = False
    ranks: list[int] | None = None  # None: the ranks that failed are the culprits
    rank: int | None = None  # the rank that reported it
    frames: list[Frame] = field(default_factory=list)
    words: str = ""  # the error's own words, for the summary
    ending: str = ""  # how its process ended, as in "was ended by SIGKILL"
    summary: str = ""  # one worked out from the figures
    notes: list[str] = field(default_factory=list)
    fixes: list[str] = field(default_factory=list)
    usual_advice: bool = True  # the cause's own fixes and next step follow these
    outcome: Outcome | None = None
    stage: str | None = None  # the one that its words imply
    offset: int | None = None  # in the squashed text, of the words to quote

    @property
    def index(self) -> int:
        return self.lines[0]
