"""Groups ranks that have the same value or message."""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

Value = TypeVar("Value", bound=Hashable)


def group_by_value(values: Mapping[int, Value]) -> dict[Value, list[int]]:
    """Group ranks that have the same value, in the order of their lowest rank."""
    groups: dict[Value, list[int]] = defaultdict(list)
    for rank in sorted(values):
        groups[values[rank]].append(rank)
    return dict(groups)


def group_by_message(messages: Mapping[int, str]) -> dict[str, list[int]]:
    """Messages that differ only in their rank's GPU are one, about `GPU N`."""
    groups = group_by_value(
        {rank: re.sub(r"\bGPU \d+ has", "GPU N has", m) for rank, m in messages.items()}
    )
    return {
        general if len({messages[rank] for rank in ranks}) > 1 else messages[ranks[0]]: ranks
        for general, ranks in groups.items()
    }


def shared_start(ours: Sequence[object], theirs: Sequence[object]) -> int:
    """How many items two sequences have in common before they differ."""
    apart = (i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b)
    return next(apart, min(len(ours), len(theirs)))
