"""How ranks, places and counts are written, everywhere."""

import difflib
import signal
from collections.abc import Iterable, Sequence
from itertools import groupby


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


def at(where: object) -> str:
    """Write ` at train.py:12`, or nothing if the place is unknown."""
    return f" at {where}" if where else ""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Write `; did you mean step?`, or nothing if no known word is close."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f"; did you mean {close[0]}?" if close else ""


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


def listed(names: Sequence[str], count: int | None = None, *, most: int = 3) -> str:
    """Write `a, b, c and 4 more`. `count` is for `names` that are only the first of so many."""
    shown = ", ".join(names[:most])
    if more := (count or len(names)) - len(names[:most]):
        return f"{shown} and {more:,} more"
    return shown


def some_names(names: Sequence[str], count: int | None = None, *, most: int = 4) -> str:
    """As `listed`, with each name in backquotes."""
    return listed([f"`{name}`" for name in names], count, most=most)


def joined(words: Sequence[str]) -> str:
    """Write `a, b and c`."""
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def signal_name(number: int) -> str:
    """Write `SIGSEGV`, or `signal 40` for one that has no name."""
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
