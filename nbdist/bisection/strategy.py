"""Which value to try next. Pure: trials go in, a value comes out.

The curves of the trials that fitted only choose the next one. The answer is always one trial that
fitted and the next that did not.
"""

from collections.abc import Sequence
from math import isqrt

from nbdist.bisection.effect import has_no_effect, value_to_compare
from nbdist.bisection.headroom import value_to_confirm
from nbdist.bisection.peak_model import fullness, largest_within, measured
from nbdist.bisection.trial import Trial, bracket, fitting

GUIDED_TRIALS = 8  # curves that have not found the boundary by then are wrong
CONFIRMING_TRIALS = 2  # at most, for the value to recommend


def next_value(low: int, high: int, trials: Sequence[Trial]) -> int | None:
    """None once the answer is proven."""
    if not _has_boundary(low, high, trials):
        return _towards_the_boundary(low, high, trials)
    if compared := value_to_compare(low, high, trials):
        return compared
    confirmed = _has_boundary(low, high, trials[:-CONFIRMING_TRIALS])
    if confirmed or has_no_effect(low, high, trials):
        return None
    return value_to_confirm(low, trials)


def _has_boundary(low: int, high: int, trials: Sequence[Trial]) -> bool:
    """It may lie beyond an end of the range."""
    fits, fails = bracket(trials)
    return (fails or high + 1) - (fits or low - 1) <= 1


def _towards_the_boundary(low: int, high: int, trials: Sequence[Trial]) -> int:
    fits, fails = bracket(trials)
    above = fails or high + 1
    if fits is None:
        # A size of 1 skips some copies, so its profile lines up with no other.
        if low == 1 and above > 2:
            return 2
        return low
    fitted = fitting(trials)
    if len(trials) >= GUIDED_TRIALS or not measured(fitted):
        return _halve(fits, above)
    if len(fitted) == 1:  # as far as would fit even if all memory grew in proportion
        guess = max(fits * 3 // 2, int(fits / fullness(fitted[0])))
    else:
        guess = largest_within(fitted, fits, high, 1)
    if min(guess, high) < above:
        return max(min(guess, high), fits + 1)
    return _after_running_out_early(trials, fits, above)


def _after_running_out_early(trials: Sequence[Trial], fits: int, above: int) -> int:
    """A GPU's allocator cannot use all of the limit, but it can use what a trial got to."""
    fitted = fitting(trials)
    reached = [fullness(t) for t in trials if t.outcome == "oom" and measured([t])]
    if len(fitted) > 1 and reached:
        should_fit = largest_within(fitted, fits, above, max(reached))
        if fits < should_fit < above:
            return (should_fit + above) // 2
    return _halve(fits, above)


def _halve(fits: int, above: int) -> int:
    """A wide bracket is halved on a log scale: boundaries lie near the low end more often."""
    if above > 4 * fits:
        return isqrt(fits * above)
    return (fits + above) // 2
