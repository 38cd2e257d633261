"""The value to recommend: the largest that leaves a tenth of every rank's memory free.

That is claimed only of a value that was tried, or on curves that have predicted a trial exactly.
"""

from collections.abc import Sequence
from math import isclose

from nbdist.bisection.peak_model import curves_of, fullness, largest_within, measured
from nbdist.bisection.trial import Trial, bracket, fitting

HEADROOM = 0.1


def with_headroom(low: int, trials: Sequence[Trial]) -> int | None:
    fitted = fitting(trials)
    if not fitted or not measured(fitted):
        return None
    share = _share(trials)
    known = [trial.value for trial in fitted if fullness(trial) <= share]
    if _predicts_exactly(fitted) and (predicted := _predicted(low, fitted, share)) >= low:
        known.append(predicted)
    return max(known, default=None)


def value_to_confirm(low: int, trials: Sequence[Trial]) -> int | None:
    """A larger value that should leave the headroom too, but has not been seen to."""
    fitted = fitting(trials)
    if not fitted or not measured(fitted):
        return None
    predicted = _predicted(low, fitted, _share(trials))
    if predicted <= (with_headroom(low, trials) or low - 1):
        return None
    return predicted


def _share(trials: Sequence[Trial]) -> float:
    """Of the limit. Where the trials ran out early, as fragmentation makes them, of that point."""
    fitted, (_, fails) = fitting(trials), bracket(trials)
    if fails is not None and len(fitted) > 1 and largest_within(fitted, fails, fails, 1) == fails:
        return (1 - HEADROOM) * fullness(fitted[-1])
    return 1 - HEADROOM


def _predicted(low: int, fitted: Sequence[Trial], share: float) -> int:
    """Below `low` if there is none. It is never a value that was seen to be too full."""
    roomy = [trial for trial in fitted if fullness(trial) <= share]
    above = [trial for trial in fitted if not roomy or trial.value > roomy[-1].value]
    if not above:
        return fitted[-1].value
    full = above[0]
    if len(fitted) == 1:
        return min(low, full.value - 1)
    by_curves = largest_within(fitted, low, full.value, share)
    if by_curves < full.value or not roomy:
        return min(by_curves, full.value - 1)
    along = (share - fullness(roomy[-1])) / (fullness(full) - fullness(roomy[-1]))
    return roomy[-1].value + int(along * (full.value - roomy[-1].value))


def _predicts_exactly(fitted: Sequence[Trial]) -> bool:
    *earlier, last = fitted
    return len(earlier) > 1 and all(
        isclose(curves_of(earlier, rank).peak(last.value), usage.peak or 0, rel_tol=1e-6)
        for rank, usage in enumerate(last.usage)
    )
