"""What the plotly figures share."""

from typing import Any

Figure = dict[str, Any]

PLOTLY = "application/vnd.plotly.v1+json"
PLOTLY_DELAY = 1.0  # lets the page paint, and listen, before plotly.js is sent unasked
INK = "#8a8f98"  # legible on light and dark pages


def themed_figure(data: list[dict[str, Any]], layout: dict[str, Any]) -> Figure:
    theme = {
        "font": {"color": INK, "size": 11, "family": "system-ui, Helvetica, Arial, sans-serif"},
        "paper_bgcolor": "rgba(0, 0, 0, 0)",
        "plot_bgcolor": "rgba(0, 0, 0, 0)",
    }
    return {"data": data, "layout": theme | layout, "config": {"displayModeBar": False}}
