"""Predicts a rank's peak at one value from its readings at others.

What is alive at any one point of a step grows along a line with the batch size, and along a
parabola with the sequence length. The peak is the highest of those curves, so it can start flat
and say little. Each point's own curve is therefore extended, wherever the trials recorded them.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from math import isclose, prod
from operator import mul

from nbdist.bisection.trial import Trial

STRETCHES = 100
MOST_DRIFT = 0.1  # profiles whose lengths differ by more took different paths


@dataclass(frozen=True)
class Curves:
    values: tuple[int, ...]
    points: frozenset[tuple[int, ...]]  # each holds its live bytes at those values

    def peak(self, value: int) -> int:
        # Lagrange's weights: a line through two trials, a parabola through three.
        weights = [
            prod((value - other) / (at - other) for other in self.values if other != at)
            for at in self.values
        ]
        return round(max(sum(map(mul, weights, point)) for point in self.points))


def measured(trials: Sequence[Trial]) -> bool:
    return all(t.usage and all(rank.peak and rank.limit for rank in t.usage) for t in trials)


def fullness(trial: Trial) -> float:
    return max(rank.peak / rank.limit for rank in trial.usage if rank.peak and rank.limit)


def largest_within(fitted: Sequence[Trial], low: int, high: int, share: float) -> int:
    """The largest value that the curves keep within this share of the limit, or `low - 1`."""
    limits = {
        curves_of(fitted, rank): share * (usage.limit or 0)
        for rank, usage in sorted(enumerate(fitted[-1].usage), key=lambda r: -(r[1].limit or 0))
    }  # ranks with the same curves count once, by their smallest limit

    def too_much(value: int) -> bool:
        return any(curves.peak(value) > limit for curves, limit in limits.items())

    return low - 1 + bisect_right(range(low, high + 1), False, key=too_much)


def curves_of(fitted: Sequence[Trial], rank: int) -> Curves:
    """From the largest of two or more values."""
    readings = {trial.value: trial.usage[rank] for trial in fitted}
    *_, lower, upper = values = sorted(readings)
    small, large = readings[lower].profile, readings[upper].profile
    aligned = [value for value in values if len(readings[value].profile) == len(large)][-3:]
    known: dict[int, Sequence[int]]
    if large and lower in aligned:
        known = {value: readings[value].profile for value in aligned}
    elif small and isclose(len(small), len(large), rel_tol=MOST_DRIFT):
        # A GPU's kernels take scratch memory at some sizes only, which shifts the points. The
        # margin keeps a spike that has crossed into the next stretch from looking like growth.
        known = {lower: _stretches(small, margin=1), upper: _stretches(large, margin=0)}
    else:
        known = {value: [readings[value].peak or 0] for value in (lower, upper)}
    return Curves(tuple(known), frozenset(zip(*known.values(), strict=True)))


def _stretches(profile: Sequence[int], margin: int) -> list[int]:
    """The highest point in each equal part of the run."""
    width = len(profile) / STRETCHES
    return [
        max(profile[max(0, int((at - margin) * width)) : int((at + 1 + margin) * width) + 1])
        for at in range(STRETCHES)
    ]
