"""The curves of two runs, on the timeline's axes."""

import math

from nbdist.common.wording import sentence
from nbdist.diagnose.diff import Diff
from nbdist.diagnose.diff.result import Curve
from nbdist.state.steps import height
from nbdist.views.plot import COLOURS, DASHES, Label, Line, Plot
from nbdist.views.timeline.curves import MOST_POINTS, plotted, step_ticks

HIGHEST_RATIO = 10  # a curve that explodes leaves the plot, or the other would be a flat line


def diff_plots(diff: Diff) -> list[Plot]:
    known = {step for pair in diff.curves.values() for curve in pair for step in curve}
    last = max(known, default=0)
    if last < 2:
        return []
    width = math.ceil(last / MOST_POINTS)
    indices = sorted({(step - 1) // width for step in known})
    steps = [min(last, (index + 1) * width) for index in indices]
    note = f", the highest of each {width:,}" if width > 1 else ""
    plots = []
    for measure, pair in diff.curves.items():
        columns = [_column(curve, indices, width) for curve in pair]
        values = [[value for value in column if value is not None] for column in columns]
        if not any(values):
            continue
        highest = [max(own) for own in values if own]
        bottom, top = min(0.0, *values[0], *values[1]), max(0.0, *highest)
        if min(highest) > 0 and top > HIGHEST_RATIO**2 * min(highest):
            top = HIGHEST_RATIO * min(highest)
        plots.append(
            Plot(
                title=f"{sentence(measure)} by step{note}",
                unit="",
                top=top + 0.1 * (top - bottom) or 1.0,
                x=[round(step / last, 5) for step in steps],
                lines=[Line("AB"[i], COLOURS[i], DASHES[i], 1.6, y) for i, y in enumerate(columns)],
                marks=[Label(p.step / last, "they part") for p in diff.partings[:1]],
                ticks=step_ticks(last),
                limits=[],
                bottom=bottom,
                steps=steps,
            )
        )
    return plots


def _column(curve: Curve, indices: list[int], width: int) -> list[float | None]:
    highest: dict[int, float] = {}
    for step, value in curve.items():
        index = (step - 1) // width
        highest[index] = max(value, highest.get(index, value), key=height)
    return [plotted(highest.get(index)) for index in indices]
