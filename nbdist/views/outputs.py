"""The end of what the ranks printed, cut to a size that a page can hold."""

from dataclasses import dataclass

from nbdist.common.grouping import group_by_value
from nbdist.common.wording import clip, counted
from nbdist.state import RunState
from nbdist.state.output import OutputTail
from nbdist.views.phrases import UNFOLDED_RANKS, brief_ranks, culprits

LINE_WIDTH = 500


@dataclass(frozen=True)
class Excerpt:
    ranks: list[int]
    title: str
    lines: list[str]


def excerpts(
    state: RunState, lines: int, *, only: int | None = None, containing: str = ""
) -> list[Excerpt]:
    """The last lines of a few ranks, culprits first. Identical output is shown once."""
    first = culprits(state)
    wrote = [rank for rank in state.ranks if rank.output.version and only in (None, rank.rank)]
    chosen = sorted(wrote, key=lambda rank: rank.rank not in first)[:UNFOLDED_RANKS]
    tails = {rank.rank: _tail(rank.output, lines, containing.lower()) for rank in chosen}
    found = [
        Excerpt(ranks, _title(state, ranks, cut), list(tail))
        for (tail, cut), ranks in group_by_value(tails).items()
        if tail
    ]
    if state.job is not None and only is None:
        tail, _ = _tail(state.job.output, lines, containing.lower())
        if tail:
            found.append(Excerpt([], state.job.title, list(tail)))
    if hidden := len(wrote) - len(chosen):
        found.append(Excerpt([], f"{counted(hidden, 'more rank')} printed too", []))
    return found


def _tail(output: OutputTail, count: int, containing: str) -> tuple[tuple[str, ...], bool]:
    lines = output.lines()
    if containing:
        lines = [line for line in lines if containing in line.lower()]
    cut = len(lines) > count or output.dropped > 0
    return tuple(clip(line, LINE_WIDTH) for line in lines[-count:]), cut


def _title(state: RunState, ranks: list[int], cut: bool) -> str:
    first = state.ranks[ranks[0]]
    if not cut:
        return brief_ranks(ranks)
    log = ""
    if first.log and not state.stopped:
        log = f", all in {first.log}"
    return f"{brief_ranks(ranks)} (the end of {counted(first.output.count, 'line')}{log})"
