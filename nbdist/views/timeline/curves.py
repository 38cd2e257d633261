"""Each rank's loss, gradient norm, rate, memory and step time, reduced to what a plot can show."""

import bisect
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from nbdist.protocol.silent import NonFinite
from nbdist.protocol.steps import StepRecord
from nbdist.state import RunState
from nbdist.state.steps import StepHistory, height
from nbdist.views.phrases import UNFOLDED_RANKS
from nbdist.views.plot import BAND, COLOURS, DASHES, Label, Line, Plot

MOST_POINTS = 256
MOST_MARKS = 16
MOST_TICKS = 6


class Metric(NamedTuple):
    title: str
    unit: str
    read: Callable[[StepRecord], float | None]


METRICS = (
    Metric("Loss", "", lambda record: record.loss),
    Metric("Gradient norm", "", lambda record: record.grad_norm),
    Metric("Learning rate", "", lambda record: record.lr),
    Metric("Step time", "ms", lambda record: record.seconds and record.seconds * 1000),
    Metric("Peak memory", "MiB", lambda record: record.peak_bytes and record.peak_bytes / 2**20),
)

_Point = list[float | None]  # the highest value of each metric in a few steps


class CurvePlotter:
    """Remembers the steps that it has reduced, so that each costs once."""

    def __init__(self) -> None:
        self._reset(None)

    def _reset(self, history: StepHistory | None) -> None:
        self._history, self._version, self._width = history, -1, 1
        self._read: dict[int, int] = {}  # the last step, by rank
        self._points: dict[int, dict[int, _Point]] = {}  # by rank and (step - 1) // width
        self._plots: list[Plot] = []

    def plots(self, state: RunState) -> list[Plot]:
        if state.steps is not self._history:
            self._reset(state.steps)
        if state.steps.version != self._version:
            self._version = state.steps.version
            self._catch_up(state.steps)
            self._plots = list(self._drawn(state))
        return self._plots

    def _catch_up(self, history: StepHistory) -> None:
        last = max(
            (own.records[-1].step for own in history.ranks.values() if own.records), default=0
        )
        while last > self._width * MOST_POINTS:
            self._width *= 2
            for rank, points in self._points.items():
                self._points[rank] = {}
                for index, point in points.items():
                    _add(self._points[rank], index // 2, point)
        for rank, own in history.ranks.items():
            start = bisect.bisect(own.records, self._read.get(rank, 0), key=lambda r: r.step)
            for record in own.records[start:]:
                point = [metric.read(record) for metric in METRICS]
                _add(self._points.setdefault(rank, {}), (record.step - 1) // self._width, point)
                self._read[rank] = record.step

    def _drawn(self, state: RunState) -> Iterator[Plot]:
        indices = sorted({index for points in self._points.values() for index in points})
        last = max(self._read.values(), default=0)
        steps = [min(last, (index + 1) * self._width) for index in indices]
        marks, ticks = _marks(state, last), step_ticks(last, state.steps.resumed_at)
        note = ""
        if self._width > 1:
            note = f", the highest of each {self._width:,}"
        for number, metric in enumerate(METRICS):
            columns = {
                rank: [plotted(points[i][number]) if i in points else None for i in indices]
                for rank, points in sorted(self._points.items())
            }
            known = [value for column in columns.values() for value in column if value is not None]
            if known:
                bottom, top = min(0.0, *known), max(0.0, *known)
                yield Plot(
                    title=f"{metric.title} by step{note}",
                    unit=metric.unit,
                    top=top + 0.1 * (top - bottom) or 1.0,
                    x=[round(step / last, 5) for step in steps],
                    lines=_lines(columns),
                    marks=marks,
                    ticks=ticks,
                    limits=[],
                    bottom=bottom,
                    steps=steps,
                )


def _add(points: dict[int, _Point], index: int, point: _Point) -> None:
    if index in points:
        point = [max(pair, key=height) for pair in zip(points[index], point, strict=True)]
    points[index] = point


def plotted(value: float | None) -> float | None:
    """JSON has no NaN. It leaves a gap, and has a mark of its own."""
    if value is None or not math.isfinite(value):
        return None
    return float(f"{value:.5g}")


def _lines(columns: dict[int, list[float | None]]) -> list[Line]:
    if len(columns) <= UNFOLDED_RANKS:
        return [
            Line(f"rank {rank}", COLOURS[index], DASHES[index % len(DASHES)], 1.6, column)
            for index, (rank, column) in enumerate(columns.items())
        ]
    by_step = [
        sorted(v for v in row if v is not None) for row in zip(*columns.values(), strict=True)
    ]

    def at_share(share: float) -> list[float | None]:
        return [values[round(share * (len(values) - 1))] if values else None for values in by_step]

    return [
        Line(BAND[0], COLOURS[0], "", 0.6, at_share(1)),
        Line(BAND[2], COLOURS[0], "", 0.6, at_share(0), fills=True),
        Line(BAND[1], COLOURS[0], "", 1.8, at_share(0.5)),
    ]


def _marks(state: RunState, last: int) -> list[Label]:
    """Findings first, then spikes, then evaluations and saves, as far as there is room."""
    history = state.steps
    events = [*_findings(state)]
    events += [(record.step, f"spike, rank {rank}") for rank, record in history.first_spikes()]
    events = events[: MOST_MARKS // 2]
    routine = list(history.marks)
    events += routine[:: math.ceil(len(routine) / (MOST_MARKS - len(events))) or 1]
    texts: dict[int, dict[str, None]] = {}
    for step, text in events:
        texts.setdefault(min(step, last), {})[text] = None
    return [Label(step / max(1, last), ", ".join(words)) for step, words in sorted(texts.items())]


def _findings(state: RunState) -> Iterator[tuple[int, str]]:
    """At the step where each began, if that is known, and else where it was found."""
    history, began = state.steps, {}
    for replicas in history.replicas.differences.values():
        began["replicas-diverged"] = min(replica.record.step for replica in replicas.values())
    for rank in state.ranks:
        for note in rank.noted(NonFinite):
            if note.harm:
                began["non-finite"] = min(note.step + 1, began.get("non-finite", note.step + 1))
    for own in history.ranks.values():
        if own.zero_lr_since is not None:
            began["ineffective-update"] = own.zero_lr_since
    for cause, step in history.findings.items():
        yield min(step, began.get(cause, step)), cause


def step_ticks(last: int, resumed_at: int = 0) -> list[Label]:
    """A resumed run has the trainer's own number in brackets."""
    spacings = (factor * 10**power for power in range(12) for factor in (1, 2, 5))
    spacing = next(spacing for spacing in spacings if last <= spacing * MOST_TICKS)
    return [
        Label(step / last, f"{step:,} ({step + resumed_at:,})" if resumed_at else f"{step:,}")
        for step in range(spacing, last + 1, spacing)
    ]
