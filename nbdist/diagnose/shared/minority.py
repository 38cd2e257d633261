"""Which ranks are the odd ones out."""

from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

from nbdist.common.grouping import group_by_value

Value = TypeVar("Value", bound=Hashable)


def minority(
    values: Mapping[int, Value], tie_break: Callable[[int], tuple[object, ...]] = lambda rank: ()
) -> list[int] | None:
    """The ranks outside the largest group of equal values, or None if no group is the largest.

    Of groups that are as large, the one whose first rank has the higher `tie_break` is the usual.
    """
    groups = list(group_by_value(values).values())
    scores = [(len(ranks), *tie_break(ranks[0])) for ranks in groups]
    if not groups or scores.count(max(scores)) > 1:
        return None
    usual = groups[scores.index(max(scores))]
    return sorted(values.keys() - set(usual))
