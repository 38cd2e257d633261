"""The plot as an image, for saved notebooks and reports, where no script runs."""

import math
from base64 import b64encode
from collections.abc import Iterator
from itertools import groupby

from nbdist.views.figures import INK
from nbdist.views.markup import Html, joined, tag
from nbdist.views.plot import Line, Plot

_WIDTH, _HEIGHT = 520, 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 510, 26, 198
_ALARM = "#ef4444"


def plot_html(plot: Plot | None) -> Html:
    """An `img`, because notebooks that are not yet trusted drop inline SVG."""
    if plot is None:
        return Html()
    drawing = tag(
        "svg",
        _axes(plot),
        _labels(plot),
        (_line(plot, line, index) for index, line in enumerate(plot.lines)),
        xmlns="http://www.w3.org/2000/svg",
        viewBox=f"0 0 {_WIDTH} {_HEIGHT}",
        font_family="sans-serif",
        font_size=11,
        fill=INK,
    )
    source = f"data:image/svg+xml;base64,{b64encode(drawing.encode()).decode()}"
    title = plot.title
    return joined(tag("p.caption", title), tag("img", src=source, alt=title, width=_WIDTH))


def _x(share: float) -> float:
    return round(_LEFT + share * (_RIGHT - _LEFT), 1)


def _y(plot: Plot, amount: float) -> float:
    return round(_BOTTOM - (amount - plot.bottom) / (plot.top - plot.bottom) * (_BOTTOM - _TOP), 1)


def _axes(plot: Plot) -> Iterator[Html]:
    span = plot.top - plot.bottom
    power = 10 ** math.floor(math.log10(span / 5))
    step = next(n * power for n in (1, 2, 5, 10, 20) if span / (n * power) <= 5)
    indices = range(math.ceil(plot.bottom / step), int(plot.top / step) + 1)
    for amount in (index * step for index in indices):
        y = _y(plot, amount)
        yield tag("path", d=f"M{_LEFT} {y}H{_RIGHT}", stroke=INK, opacity=0.25)
        yield tag("text", f"{amount:g} {plot.unit}", x=_LEFT - 6, y=y + 4, text_anchor="end")
    for tick in plot.ticks:
        yield tag("text", tick.text, x=_x(tick.at), y=_BOTTOM + 16, text_anchor="middle")


def _labels(plot: Plot) -> Iterator[Html]:
    for mark in plot.marks:
        x = _x(mark.at)
        yield tag("path", d=f"M{x} {_TOP}V{_BOTTOM}", stroke=INK, stroke_dasharray="2,3")
        yield tag("text", mark.text, transform=f"translate({x - 4} {_BOTTOM - 4}) rotate(-90)")
    for limit in plot.limits:
        y = _y(plot, limit.at)
        yield tag("path", d=f"M{_LEFT} {y}H{_RIGHT}", stroke=_ALARM, stroke_dasharray="6,3")
        yield tag("text", limit.text, x=_LEFT + 4, y=y - 4, fill=_ALARM)


def _line(plot: Plot, line: Line, index: int) -> Iterator[Html]:
    known = groupby(zip(plot.x, line.y, strict=True), key=lambda point: point[1] is not None)
    strokes = (
        "M" + "L".join(f"{_x(x)} {_y(plot, y or 0)}" for x, y in points)
        for is_known, points in known
        if is_known
    )
    key = _LEFT + index * (_RIGHT - _LEFT) // max(len(plot.lines), 4)
    yield tag(
        "path",
        d=f"M{key} 10h14{''.join(strokes)}",
        fill="none",
        stroke=line.colour,
        stroke_width=line.width,
        stroke_dasharray=line.dash or None,
    )
    if len(plot.x) == 1 and (only := line.y[0]) is not None:
        yield tag("circle", cx=_x(plot.x[0]), cy=_y(plot, only), r=3, fill=line.colour)
    yield tag("text", line.name, x=key + 17, y=14)
