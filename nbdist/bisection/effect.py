"""Whether the value reaches the script at all.

The peak cannot tell: the optimizer step may set it, and a GPU's allocator rounds it. The sum of
all the bytes that a rank asked for changes with any tensor that depends on the value.
"""

from collections.abc import Sequence
from math import isclose

from nbdist.bisection.trial import Trial

SAME = 1e-7  # nbdist's own readings of a large model take a few bytes


def has_no_effect(low: int, high: int, trials: Sequence[Trial]) -> bool:
    values = {trial.value for trial in trials}
    whole_range = len(values) > 1 and min(values) <= max(low, 2) and high in values
    return whole_range and same_memory(trials) and _got_far_enough(trials[0])


def value_to_compare(low: int, high: int, trials: Sequence[Trial]) -> int | None:
    """One more value, if those so far leave it open whether it has an effect."""
    values = {trial.value for trial in trials}
    if low == high or not same_memory(trials):
        return None
    if values == {low}:
        return low + 1
    if len(values) == 1 or min(values) > max(low, 2):
        return low
    if high not in values and _got_far_enough(trials[0]):
        return high
    return None


def same_memory(trials: Sequence[Trial]) -> bool:
    """Whether all are known to have asked for the same, and to have ended alike."""
    if len({trial.outcome for trial in trials}) != 1:
        return False
    first, *others = map(_requests, trials)
    return bool(first) and all(
        len(other) == len(first)
        and all(isclose(a, b, rel_tol=SAME) for a, b in zip(first, other, strict=True))
        for other in others
    )


def _requests(trial: Trial) -> list[int]:
    """Empty if they are unknown. The ranks that wait for one that ran out stop anywhere."""
    requests = [usage.requested for usage in trial.usage]
    if trial.oom is not None:
        requests = [requests[min(trial.ranks)], trial.oom.wanted]
    elif trial.outcome != "ok":
        return []
    known = [count for count in requests if count is not None]
    if len(known) < len(requests):
        return []
    return known


def _got_far_enough(trial: Trial) -> bool:
    """One that ran out while it built its model may have had yet to use the value."""
    return trial.oom is None or trial.oom.computing or trial.oom.batch_matters
