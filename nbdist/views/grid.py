"""The rank-by-stage grid, as data."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from nbdist.common.grouping import group_by_value
from nbdist.common.units import duration
from nbdist.common.wording import counted
from nbdist.protocol.records import Frame
from nbdist.protocol.stages import STAGES
from nbdist.state import RankState, RunState, Wait
from nbdist.views.phrases import TONES, UNFOLDED_RANKS, Tone, activity, brief_ranks, culprits

MAX_ROWS = 12


@dataclass(frozen=True)
class Cell:
    tone: Tone
    time: str = ""  # in a folded row, the slowest rank's


@dataclass(frozen=True)
class Row:
    label: str
    host: str  # empty on a single node
    cells: list[Cell]
    tone: Tone
    activity: str
    where: Frame | None


@dataclass(frozen=True)
class Grid:
    stages: list[str]
    rows: list[Row]


def short_name(stage: str) -> str:
    if stage in STAGES:
        return STAGES[stage].short_name
    return stage


def grid(state: RunState) -> Grid:
    stages = _columns(state)
    waits = {rank: wait for wait in state.waits for rank in wait.ranks}
    groups = _groups(state, waits)
    rows = [_row(state, ranks, stages, waits) for ranks in sorted(groups[:MAX_ROWS])]
    if rest := [rank for ranks in groups[MAX_ROWS:] for rank in ranks]:
        others = f"in {counted(len(groups) - MAX_ROWS, 'other state')}"
        blank = [Cell("quiet")] * len(stages)
        rows.append(Row(brief_ranks(rest), "", blank, "quiet", others, None))
    return Grid(stages, rows)


def _columns(state: RunState) -> list[str]:
    """The stages met so far, in the script's order, then those that may still come."""
    paths = {(*r.completed, *(name for name, _ in r.open_stages)): None for r in state.ranks}
    met = [stage for path in sorted(paths, key=len, reverse=True) for stage in path]
    met += [rank.position for rank in state.ranks if rank.failure and _in_stage(rank.position)]
    ahead = [stage for stage in STAGES.values() if stage.expected and state.status != "finished"]
    if "first_forward" in met:
        ahead = [stage for stage in ahead if not stage.builds_the_run]
    return list(dict.fromkeys([*met, *(stage.name for stage in ahead)]))


def _in_stage(position: str) -> bool:
    return position not in ("startup", "training") and not position.startswith("after_")


def _groups(state: RunState, waits: Mapping[int, Wait]) -> list[list[int]]:
    """Ranks that share a row. Culprits come first, so that they are never cut off."""
    if len(state.ranks) <= UNFOLDED_RANKS:
        return [[rank.rank] for rank in state.ranks]
    blamed = culprits(state)
    suspects = blamed | {rank for wait in state.waits for rank in wait.missing}

    def likeness(rank: RankState) -> Hashable:
        suspect, wait = rank.rank in suspects, id(waits.get(rank.rank))
        moving = rank.phase == "running" and not suspect and rank.rank not in waits
        ending = None
        if rank.phase in ("failed", "dead"):
            ending = activity(rank, None)
        if moving:
            line = None
        else:
            line = rank.where
        place = (len(rank.stages), rank.position, line)
        return (rank.phase, rank.cell is None, suspect, wait, ending, place)

    groups = group_by_value({rank.rank: likeness(rank) for rank in state.ranks}).values()
    return sorted(groups, key=lambda g: (g[0] not in blamed, g[0] not in suspects, -len(g)))


def _row(state: RunState, members: list[int], stages: list[str], waits: Mapping[int, Wait]) -> Row:
    ranks = [state.ranks[rank] for rank in members]
    slowest = min(ranks, key=lambda rank: rank.step)
    wait = waits.get(slowest.rank)
    tone = TONES[slowest.phase]
    if wait and slowest.alive and not slowest.failure:
        tone = "warn"
    seconds = _longest_times(ranks)
    return Row(
        label=brief_ranks(members),
        host=_hosts(state, ranks),
        cells=[_cell(state, slowest, stage, seconds.get(stage)) for stage in stages],
        tone=tone,
        activity=activity(slowest, wait),
        where=slowest.where if all(rank.where == slowest.where for rank in ranks) else None,
    )


def _longest_times(ranks: Sequence[RankState]) -> dict[str, float]:
    longest: dict[str, float] = {}
    for rank in ranks:
        totals: dict[str, float] = {}
        for end in rank.stages:
            total = totals[end.stage] = totals.get(end.stage, 0.0) + end.seconds
            if total >= longest.get(end.stage, 0.0):
                longest[end.stage] = total
    return longest


def _cell(state: RunState, rank: RankState, stage: str, seconds: float | None) -> Cell:
    if rank.phase in ("failed", "dead") and rank.position == stage:
        return Cell("bad")
    began = dict(rank.open_stages).get(stage)
    if began is not None and rank.phase == "running":
        return Cell("active", duration(max(state.now - began, 0.0)))
    if began is not None and rank.phase == "paused":
        return Cell("held")
    if seconds is None:
        return Cell("quiet")
    times = rank.completed.count(stage)
    if times > 1:
        return Cell("good", f"{duration(seconds)} ×{times}")
    return Cell("good", duration(seconds))


def _hosts(state: RunState, ranks: Sequence[RankState]) -> str:
    nodes = {rank.node for rank in ranks if rank.pid is not None} & state.nodes.keys()
    if len(state.nodes) < 2 or not nodes:
        return ""
    if len(nodes) == 1:
        return state.nodes[nodes.pop()].host
    return counted(len(nodes), "node")
