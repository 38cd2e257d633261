"""Which value to try next. Pure: trials go in, a value comes out.

The curves of the trials that fitted only choose the next one. The answer is always one trial that
fitted and the next that did not.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import isqrt
from typing import Literal

from nbdist.bisection.peak_model import Curves, curves_through
from nbdist.common.wording import name_ranks
from nbdist.protocol.trials import ModelFootprint, Usage
from nbdist.protocol.verdict import Verdict

GUIDED_TRIALS = 8  # curves that have not found the boundary by then are wrong
STEP_BACK = 0.9  # where a GPU runs out before its curves do, fragmentation took about this much
HEADROOM = 0.1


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
    build: ModelFootprint | None = field(
        default=None, repr=False
    )  # if even the lowest value ran out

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
    return max((trial.value for trial in _fitting(trials, fails)), default=None), fails


def next_value(low: int, high: int, trials: Sequence[Trial]) -> int | None:
    """None once the boundary is proven, or is known to lie beyond an end of the range."""
    fits, fails = bracket(trials)
    above = high + 1 if fails is None else fails
    below = low - 1 if fits is None else fits
    if above - below <= 1:
        return None
    if fits is None:
        # A size of 1 skips some copies, so its profile lines up with no other.
        if low == 1 and above > 2:
            return 2
        return low
    if len(trials) < GUIDED_TRIALS and (guess := _guess(_fitting(trials, fails), high)):
        if min(guess, high) < above:
            return max(min(guess, high), fits + 1)
        if fits < int(guess * STEP_BACK) < above:
            return int(guess * STEP_BACK)
    return _halve(fits, above)


def with_headroom(low: int, trials: Sequence[Trial]) -> int | None:
    """The largest value that leaves a tenth of every rank's limit free, if one is known."""
    fits, fails = bracket(trials)
    if fits is None:
        return None
    fitting = _fitting(trials, fails)
    if not _measured(fitting):
        return None
    if len(fitting) == 1:
        if _fullness(fitting[0]) <= 1 - HEADROOM:
            return fits
        return None
    # Where the trials ran out early, as fragmentation makes them, count from there.
    ran_out_early = fails is not None and _largest(fitting, fails, fails, 1) == fails
    share = 1 - HEADROOM
    if ran_out_early:
        share *= _fullness(fitting[-1])
    seen = [trial.value for trial in fitting if _fullness(trial) <= share]
    roomy = max([_largest(fitting, low, fits, share), *seen])
    if roomy < low:
        return None
    return roomy


def _fitting(trials: Sequence[Trial], fails: int | None) -> list[Trial]:
    fitted = {trial.value: trial for trial in trials if trial.outcome == "ok"}
    return [fitted[value] for value in sorted(fitted) if fails is None or value < fails]


def _halve(fits: int, above: int) -> int:
    """A wide bracket is halved on a log scale: boundaries lie near the low end more often."""
    if above > 4 * fits:
        return isqrt(fits * above)
    return (fits + above) // 2


def _measured(trials: Sequence[Trial]) -> bool:
    return all(t.usage and all(rank.peak and rank.limit for rank in t.usage) for t in trials)


def _fullness(trial: Trial) -> float:
    return max(rank.peak / rank.limit for rank in trial.usage if rank.peak and rank.limit)


def _guess(fitting: Sequence[Trial], high: int) -> int | None:
    if not _measured(fitting):
        return None
    last = fitting[-1]
    if len(fitting) == 1:  # as far as would fit even if all memory grew in proportion
        return max(last.value * 3 // 2, int(last.value / _fullness(last)))
    return _largest(fitting, last.value, 2 * high, 1)


def _largest(fitting: Sequence[Trial], low: int, high: int, share: float) -> int:
    """The largest value that the curves keep within this share of the limit, or `low - 1`."""
    limits = {
        _curves(fitting, rank): share * (usage.limit or 0)
        for rank, usage in sorted(enumerate(fitting[-1].usage), key=lambda r: -(r[1].limit or 0))
    }  # ranks with the same curves count once, by their smallest limit

    def too_much(value: int) -> bool:
        return any(curves.peak(value) > limit for curves, limit in limits.items())

    return low - 1 + bisect_right(range(low, high + 1), False, key=too_much)


def _curves(fitting: Sequence[Trial], rank: int) -> Curves:
    return curves_through({trial.value: trial.usage[rank] for trial in fitting})
