"""The memory timeline, reduced to what a plot can show.

A pause of an hour must not squeeze a stage of a second, so stretches in which memory stands
still are drawn short, and so is start-up. The axis is labelled with real times.
"""

from dataclasses import dataclass, field
from itertools import pairwise

from nbdist.common.units import duration, size
from nbdist.state import RunState
from nbdist.state.memory_history import Mark, MemoryHistory, Point
from nbdist.views.grid import short_name
from nbdist.views.phrases import UNFOLDED_RANKS, culprits

MAX_POINTS = 300
MAX_MARKS = 12
LONGEST_GAP = 1.0  # seconds that a still stretch takes up on the axis
NOISE = 0.003  # a smaller share of change counts as standing still
MARK_ROOM = 0.045  # the share of the axis that a stage's label needs

COLOURS = ("#3b82f6", "#f97316", "#10b981", "#d946ef", "#06b6d4", "#eab308", "#8b5cf6", "#f43f5e")
_UNITS = (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10), ("B", 1))
DASHES = ("", "6,3", "2,3", "9,3,2,3")
BAND = ("highest rank", "median", "lowest")

_Reading = tuple[float, tuple[int | None, ...]]  # a time, and the bytes of each line


@dataclass(frozen=True)
class Line:
    name: str
    colour: str
    dash: str
    width: float
    y: list[float | None]
    fills: bool = False  # the band between it and the line before


@dataclass(frozen=True)
class Label:
    at: float
    text: str


@dataclass(frozen=True)
class Plot:
    title: str
    unit: str
    top: float
    x: list[float]  # from 0 to 1
    lines: list[Line]
    marks: list[Label]
    ticks: list[Label]
    limits: list[Label]
    bottom: float = 0.0
    steps: list[int] = field(default_factory=list)  # for each of `x`, if it stands for a step


class Plotter:
    """Remembers the points that it has reduced, so that each costs once."""

    def __init__(self) -> None:
        self._source: tuple[MemoryHistory, int] | None = None
        self._read = 0
        self._changes: list[_Reading] = []

    def plot(self, state: RunState) -> Plot | None:
        self._catch_up(state)
        if not self._changes:
            return None
        readings = _thinned(self._changes)
        first_marks = enumerate(state.memory_history.marks[:MAX_MARKS])
        marks = [Mark(time + 1e-6 * i, stage) for i, (time, stage) in first_marks]  # never a tie
        place = _places([time for time, _ in readings], [mark.time for mark in marks])
        limits = sorted({rank.memory.limit for rank in state.ranks if rank.memory.limit})
        peak = max([*limits, *(count or 0 for _, counts in readings for count in counts), 1])
        unit, scale = next(u for u in _UNITS if peak >= 2 * u[1] or u[1] == 1)
        if state.memory_history.of_tensors:
            title = "Tensor memory over time"
        else:
            title = "Host memory over time"
        return Plot(
            title=title,
            unit=unit,
            top=round(1.15 * peak / scale, 2),
            x=[*(place[time] for time, _ in readings), 1.0],
            lines=_lines(state, [*readings, readings[-1]], scale),
            marks=[Label(place[mark.time], short_name(mark.stage)) for mark in marks],
            ticks=_ticks(place),
            limits=[Label(n / scale, f"limit on tensor bytes: {size(n)}") for n in limits[:3]],
        )

    def _catch_up(self, state: RunState) -> None:
        memory_history = state.memory_history
        if self._source != (memory_history, memory_history.thinned):
            self._source = (memory_history, memory_history.thinned)
            self._read = 0
            self._changes = []
        for index in range(self._read, len(memory_history.points)):
            point = memory_history.points[index]
            counts = _counts(point, len(state.ranks))
            if self._changes and not _moved(self._changes[-1][1], counts):
                continue
            if self._changes and memory_history.points[index - 1].time > self._changes[-1][0]:
                self._changes.append((memory_history.points[index - 1].time, self._changes[-1][1]))
            self._changes.append((point.time, counts))
        self._read = len(memory_history.points)


def _counts(point: Point, ranks: int) -> tuple[int | None, ...]:
    if ranks <= UNFOLDED_RANKS:
        return tuple(point.used.get(rank) for rank in range(ranks))
    ordered = sorted(point.used.values())
    return (ordered[-1], ordered[len(ordered) // 2], ordered[0])


def _moved(before: tuple[int | None, ...], after: tuple[int | None, ...]) -> bool:
    return any(_differs(old, new) for old, new in zip(before, after, strict=True))


def _differs(old: int | None, new: int | None) -> bool:
    if old is None or new is None:
        return old != new
    return abs(new - old) > NOISE * old


def _thinned(readings: list[_Reading]) -> list[_Reading]:
    """Keep the highest of each bunch, so that peaks survive, and always the last."""
    stride = len(readings) // MAX_POINTS + 1
    earlier = readings[:-1]
    bunches = (earlier[start : start + stride] for start in range(0, len(earlier), stride))
    peaks = [max(bunch, key=lambda r: max(count or 0 for count in r[1])) for bunch in bunches]
    return [*peaks, readings[-1]]


def _places(times: list[float], marks: list[float]) -> dict[float, float]:
    """Where each time falls on the axis. The last stretch is the present."""
    knots = sorted({*times, *marks})
    gaps = [min(later - earlier, LONGEST_GAP) for earlier, later in pairwise(knots)]
    # Startup is compressed, because imports take long and show little.
    startup = 0
    if marks:
        startup = knots.index(marks[0])
    if spent := sum(gaps[:startup]):
        allowed = min(spent, max(sum(gaps[startup:]) / 3, LONGEST_GAP))
        gaps[:startup] = [gap * allowed / spent for gap in gaps[:startup]]
    room = MARK_ROOM * max(sum(gaps), 4 * LONGEST_GAP) / (1 - MARK_ROOM * len(marks))
    places = {knots[0]: room if knots[0] in marks else 0.0}
    last_mark = 0.0
    for (earlier, later), gap in zip(pairwise(knots), gaps, strict=True):
        if earlier in marks:
            last_mark = places[earlier]
        earliest = 0.0
        if later in marks:
            earliest = last_mark + room
        places[later] = max(places[earlier] + gap, earliest)
    width = places[knots[-1]] + room
    return {time: round(place / width, 4) for time, place in places.items()}


def _ticks(place: dict[float, float]) -> list[Label]:
    ticks: list[Label] = []
    for time, at in place.items():
        if not ticks or (at - ticks[-1].at > 0.16 and duration(time) != ticks[-1].text):
            ticks.append(Label(at, duration(time)))
    return ticks


def _lines(state: RunState, readings: list[_Reading], scale: int) -> list[Line]:
    names, blamed = list(BAND), set()
    if len(state.ranks) <= UNFOLDED_RANKS:
        names, blamed = [f"rank {rank.rank}" for rank in state.ranks], culprits(state)
    if len(blamed) != 1:
        blamed = set()
    columns = zip(*(counts for _, counts in readings), strict=True)
    lines = []
    for index, (name, column) in enumerate(zip(names, columns, strict=True)):
        if all(count is None for count in column):
            continue
        values = [None if count is None else round(count / scale, 2) for count in column]
        if index in blamed:
            lines.append(Line(name, COLOURS[index], "", 3.2, values))
        else:
            lines.append(Line(name, COLOURS[index], DASHES[index % len(DASHES)], 1.8, values))
    return lines
