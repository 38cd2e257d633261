"""One run with one value, and what several of them prove."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from nbdist.common.wording import name_ranks
from nbdist.diagnose.live.failures.oom.savings import OomFacts
from nbdist.protocol.trials import Usage
from nbdist.protocol.verdict import Verdict


@dataclass(frozen=True)
class Trial:
    value: int
    outcome: Literal["ok", "oom", "failed", "hung"]
    usage: Sequence[Usage] = field(default=(), repr=False)  # by rank
    stage: str | None = None  # where it broke
    ranks: Sequence[int] = ()  # those that broke
    seconds: float = 0.0
    steps: int = 0  # optimizer steps that it got through
    notices: Sequence[str] = field(default=(), repr=False)
    verdict: Verdict | None = field(default=None, repr=False)
    oom: OomFacts | None = field(default=None, repr=False)  # of the lowest rank that ran out

    @property
    def peak_bytes(self) -> list[int | None]:
        return [rank.peak for rank in self.usage]


def where_it_broke(trial: Trial) -> str:
    """Write ` on rank 1 in first_forward`, as far as that is known."""
    ranks = ""
    if trial.ranks:
        ranks = f" on {name_ranks(trial.ranks)}"
    if trial.stage:
        return f"{ranks} in {trial.stage}"
    return ranks


def bracket(trials: Sequence[Trial]) -> tuple[int | None, int | None]:
    """`(fits, fails)`: the smallest value that ran out, and the largest below it that did not."""
    fails = min((trial.value for trial in trials if trial.outcome == "oom"), default=None)
    return max((trial.value for trial in fitting(trials)), default=None), fails


def fitting(trials: Sequence[Trial]) -> list[Trial]:
    """The latest trial of each value below the smallest that ran out, in order of value."""
    fails = min((trial.value for trial in trials if trial.outcome == "oom"), default=None)
    fitted = {trial.value: trial for trial in trials if trial.outcome == "ok"}
    return [fitted[value] for value in sorted(fitted) if fails is None or value < fails]
