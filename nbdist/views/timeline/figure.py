"""All the curves as one plotly figure, with a row for each."""

from html import escape
from typing import Any

from nbdist.views.figures import INK, Figure, themed_figure
from nbdist.views.plot import Line, Plot

_RULE = "rgba(138, 143, 152, 0.22)"
ROW_HEIGHT = 130


def timeline_figure(plots: list[Plot]) -> Figure:
    first, last = plots[0], plots[0].steps[-1]
    layout: dict[str, Any] = {
        "grid": {"rows": len(plots), "columns": 1, "pattern": "coupled", "ygap": 0.15},
        "height": ROW_HEIGHT * len(plots) + 70,
        "margin": {"l": 70, "r": 8, "t": 30, "b": 40},
        "legend": {"orientation": "h", "x": 1, "xanchor": "right", "y": 1, "yanchor": "bottom"},
        "xaxis": {"title": {"text": first.title.partition(" by ")[2]}, "gridcolor": _RULE},
        "shapes": [_rule(mark.at * last) for mark in first.marks],
        "annotations": [_label(mark.at * last, mark.text) for mark in first.marks],
    }
    data = []
    for row, plot in enumerate(plots, 1):
        title = " ".join([plot.title.partition(" by ")[0], plot.unit and f"({plot.unit})"])
        axis = {"title": {"text": title}, "gridcolor": _RULE, "zerolinecolor": _RULE}
        scale = {"range": [plot.bottom, plot.top], "exponentformat": "e"}
        layout[f"yaxis{row}" if row > 1 else "yaxis"] = axis | scale
        data += [
            {
                "x": plot.steps,
                "y": line.y,
                "yaxis": f"y{row}",
                "name": line.name,
                "legendgroup": line.name,
                "showlegend": row == 1,
                "mode": "lines" if len(plot.steps) > 1 else "markers",
                "connectgaps": True,
                "fill": "tonexty" if line.fills else "none",
                "line": {"color": line.colour, "width": line.width, "dash": _dashes(line)},
            }
            for line in plot.lines
        ]
    return themed_figure(data, layout)


def _dashes(line: Line) -> str:
    """So that a curve does not hide an equal one."""
    return ",".join(f"{length}px" for length in line.dash.split(",") if length) or "solid"


def _rule(step: float) -> dict[str, Any]:
    line = {"color": INK, "width": 0.7, "dash": "dot"}
    return {"type": "line", "x0": step, "x1": step, "y0": 0, "y1": 1, "yref": "paper", "line": line}


def _label(step: float, text: str) -> dict[str, Any]:
    place = {"x": step, "y": 1, "yref": "paper", "xanchor": "right", "yanchor": "top"}
    return place | {"text": escape(text), "textangle": -90, "showarrow": False}
