"""The simple locals that differ between ranks."""

import re
from collections.abc import Sequence

from nbdist.common.grouping import group_by_value
from nbdist.common.wording import name_ranks
from nbdist.diagnose.outside.readings import RankReading

COUNTER = re.compile(r"(\w+_)?(step|epoch|iter|iteration)|batch_idx|it")
MOST_SHOWN = 5
MOST_VALUES = 4


def differing(ranks: Sequence[RankReading]) -> dict[str, dict[int, str]]:
    """By name and rank, counters first. A value that only says which rank it is does not count."""
    values: dict[str, dict[int, str]] = {}
    for rank in ranks:
        for name, value in rank.variables.items():
            values.setdefault(name, {})[rank.rank] = value
    names = [
        name
        for name, by_rank in values.items()
        if len(set(by_rank.values())) > 1 and not _names_the_rank(name, by_rank)
    ]
    return {name: values[name] for name in sorted(names, key=lambda n: not COUNTER.fullmatch(n))}


def _names_the_rank(name: str, values: dict[int, str]) -> bool:
    if COUNTER.fullmatch(name):
        return False
    own = all(re.findall(r"\d+", value) == [str(rank)] for rank, value in values.items())
    return own or name.endswith("rank")


def differences(ranks: Sequence[RankReading]) -> list[str]:
    lines = []
    for name, values in list(differing(ranks).items())[:MOST_SHOWN]:
        sides = [f"{value} on {name_ranks(own)}" for value, own in group_by_value(values).items()]
        if len(sides) > MOST_VALUES:
            sides[MOST_VALUES:] = ["others on the rest"]
        lines.append(f"`{name}` is {', '.join(sides)}")
    return lines


def ahead(ranks: Sequence[RankReading]) -> list[int]:
    """By the outermost counter that differs: the minority, or on a tie those further on."""
    for name, values in differing(ranks).items():
        if COUNTER.fullmatch(name) and all(value.isdigit() for value in values.values()):
            sides = group_by_value(values)
            usual = max(sides, key=lambda value: (len(sides[value]), -int(value)))
            return sorted(values.keys() - set(sides[usual]))
    return []
