"""How ranks, places, counts, sizes and times are written, everywhere."""

import re
import signal
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from itertools import groupby
from typing import TypeVar

from nbdist.protocol.records import Frame

Value = TypeVar("Value", bound=Hashable)


def rank_list(ranks: Iterable[int]) -> str:
    """Write `0-2, 5`."""
    spans = []
    for _, pairs in groupby(enumerate(sorted(set(ranks))), key=lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        spans.append(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}")
    return ", ".join(spans)


def name_ranks(ranks: Iterable[int]) -> str:
    """Write `rank 3` or `ranks 0-2, 5`."""
    distinct = set(ranks)
    if len(distinct) == 1:
        noun = "rank"
    else:
        noun = "ranks"
    return f"{noun} {rank_list(distinct)}"


def ranks_that(ranks: Iterable[int], singular: str, plural: str) -> str:
    """Write `rank 3 waits` or `ranks 0-2 wait`."""
    distinct = set(ranks)
    return f"{name_ranks(distinct)} {singular if len(distinct) == 1 else plural}"


def fold(values: Mapping[int, Value]) -> dict[Value, list[int]]:
    """Group ranks that have the same value, in the order of their lowest rank."""
    groups: dict[Value, list[int]] = defaultdict(list)
    for rank in sorted(values):
        groups[values[rank]].append(rank)
    return dict(groups)


def fold_messages(messages: Mapping[int, str]) -> dict[str, list[int]]:
    """As `fold`, but messages that differ only in their rank's GPU are one, about `GPU N`."""
    groups = fold({rank: re.sub(r"\bGPU \d+ has", "GPU N has", m) for rank, m in messages.items()})
    return {
        general if len({messages[rank] for rank in ranks}) > 1 else messages[ranks[0]]: ranks
        for general, ranks in groups.items()
    }


def at(where: Frame | None) -> str:
    """Write ` at train.py:12`, or nothing if the place is unknown."""
    return f" at {where}" if where else ""


def sentence(text: str) -> str:
    """Capitalise the first letter and leave the others as they are."""
    return text[:1].upper() + text[1:]


def clip(text: str, width: int) -> str:
    if len(text) <= width:
        return text
    return text[: width - 1] + "…"


def counted(count: int, noun: str) -> str:
    """Write `1 rank` or `1,024 ranks`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def signal_name(number: int) -> str:
    """Write `SIGSEGV`, or `signal 40` for one that has no name."""
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def size(count: float, *, signed: bool = False) -> str:
    """Write bytes as `14.1 GiB`."""
    if count < 0:
        sign = "-"
    elif signed:
        sign = "+"
    else:
        sign = ""
    amount = float(abs(count))
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if amount < 1024 or unit == "TiB":
            break
        amount /= 1024
    if unit == "B" or amount >= 100:
        decimals = 0
    else:
        decimals = 1
    return f"{sign}{amount:.{decimals}f} {unit}"


def duration(seconds: float) -> str:
    """Write `0.3 s`, `40 s`, `12 min` or `2.5 h`."""
    if seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 180:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"
