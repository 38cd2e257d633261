"""What the timeline says in words, and the parts of a step's time as bars."""

import statistics
from collections.abc import Iterator
from typing import NamedTuple

from nbdist.common.units import milliseconds
from nbdist.common.wording import counted, listed
from nbdist.protocol.steps import StepRecord
from nbdist.state import RunState
from nbdist.state.step_times import PHASES, StepWindow, busy, latest_steps
from nbdist.views.markup import Html, joined, tag
from nbdist.views.phrases import UNFOLDED_RANKS, brief_ranks

PARTS = (*PHASES, "waiting")

SHOWN_SPIKES = 3
SHOWN_ROWS = 16
MUCH = 0.3  # of a step
FEWEST_STEPS = 12

_COLOURS = {
    "data": "#f97316",
    "forward": "#3b82f6",
    "backward": "#8b5cf6",
    "optimizer": "#10b981",
    "other": "#eab308",
    "waiting": "#a8a29e",
}


class Split(NamedTuple):
    label: str
    seconds: dict[str, float]  # a step's mean, by part

    @property
    def total(self) -> float:
        return sum(self.seconds.values())


def splits(window: StepWindow) -> list[Split]:
    """With many ranks, the three busiest and then the rest together."""
    if not window.steps:
        return []
    rows = [[rank] for rank in window.times]
    if len(rows) > UNFOLDED_RANKS:
        rows.sort(key=lambda ranks: -window.mean("busy", ranks))
        rows = [*rows[:3], [rank for (rank,) in rows[3:]]]
    return [Split(brief_ranks(r), {part: window.mean(part, r) for part in PARTS}) for r in rows]


def observations(state: RunState, window: StepWindow) -> Iterator[str]:
    history = state.steps
    if history.resumed_at:
        yield (
            f"The run resumed after the trainer's step {history.resumed_at:,}, so step 1 here is "
            f"its step {history.resumed_at + 1:,}."
        )
    spikes = history.first_spikes()
    for rank, record in spikes[:SHOWN_SPIKES]:
        yield _spike_text(rank, record)
    if len(spikes) > SHOWN_SPIKES:
        yield f"cluster.timeline().spikes has {counted(len(spikes) - SHOWN_SPIKES, 'more spike')}."
    if len(window.steps) >= FEWEST_STEPS and not state.remarks:
        yield from _shared_slowness(window)


def _spike_text(rank: int, record: StepRecord) -> str:
    assert record.spike is not None
    text = (
        f"Step {record.step:,}: rank {rank}'s loss is {record.loss:.4g} against a recent "
        f"{record.spike.usual:.4g}."
    )
    if rows := record.spike.samples:
        text += f" Its batch: rows {listed([str(row) for row in rows], most=SHOWN_ROWS)}."
    return text


def _shared_slowness(window: StepWindow) -> Iterator[str]:
    """What costs time without any one rank being the slow one."""
    step = window.usual("total", window.times)
    loading = min(window.usual("data", [rank]) for rank in window.times)
    if loading > max(MUCH * step, 0.005):
        yield (
            f"Every rank spends {loading / step:.0%} of a step or more before the forward, where "
            "data is loaded. Give the DataLoader num_workers, or prepare the data beforehand."
        )
    if window.usual("waiting", window.times) + window.mean("waiting", window.times) < MUCH * step:
        return
    uneven = []
    for records in zip(*window.records.values(), strict=True):
        slowest = max(records, key=lambda record: busy(record.times) if record.times else 0)
        sizes = [record.input_size or 0 for record in records]
        uneven.append((slowest.input_size or 0) > 1.1 * min(sizes))
    if statistics.fmean(uneven) >= 0.7:
        yield (
            "At each step the ranks wait for whichever has the longest sequences. Group the "
            "samples by length, or pack them."
        )


def summary_text(state: RunState) -> str:
    window = latest_steps(state.steps)
    lines = []
    if rows := splits(window):
        lines.append(_caption(window))
    for row in rows:
        parts = (f"{part} {milliseconds(s)}" for part, s in row.seconds.items() if s >= 5e-5)
        lines.append(f"  {row.label}: {milliseconds(row.total)} = {' + '.join(parts)}")
    return "\n".join([*lines, *observations(state, window)])


def summary_html(state: RunState) -> Html:
    window = latest_steps(state.steps)
    rows = splits(window)
    notes = [tag("p.observation", text) for text in observations(state, window)]
    if not rows:
        return joined(notes)
    longest = max(row.total for row in rows)
    shown = [part for part in PARTS if any(row.seconds[part] > longest / 500 for row in rows)]
    legend = (tag("span", tag("i", style=f"background:{_COLOURS[p]}"), f"{p} ") for p in shown)
    bars = (
        (tag("span", row.label), _bar(row, longest), tag("span", f" {milliseconds(row.total)} "))
        for row in rows
    )
    return joined(
        tag("p.caption", _caption(window)),
        tag("div.splits", bars),
        tag("p.parts.faint.small", legend),
        notes,
    )


def _caption(window: StepWindow) -> str:
    return f"Mean step time, steps {window.steps[0]:,} to {window.steps[-1]:,}"


def _bar(row: Split, longest: float) -> Html:
    pieces = (
        tag(
            "i",
            style=f"width:{seconds / longest:.1%};background:{_COLOURS[part]}",
            title=f"{part}: {milliseconds(seconds)} ({seconds / row.total:.0%})",
        )
        for part, seconds in row.seconds.items()
        if seconds
    )
    return tag("span.split", pieces)
