"""Plotly figures of what memory holds: bars by stage, and a treemap by module."""

from collections import Counter, defaultdict
from html import escape
from typing import Any

from nbdist.common.units import size
from nbdist.common.wording import name_ranks
from nbdist.protocol.memory import Breakdown, Part
from nbdist.views.figures import INK, Figure, themed_figure
from nbdist.views.markup import Html, tag
from nbdist.views.memory.breakdown import Groups, fullest

MOST_MODULES = 12

_BY_STAGE = "Tensors at the end of each stage"
_COLOURS: dict[Part, str] = {
    "frozen parameters": "#64748b",
    "trainable parameters": "#3b82f6",
    "gradients": "#06b6d4",
    "optimizer state": "#8b5cf6",
    "DDP and FSDP buffers": "#10b981",
    "activations": "#f97316",
    "temporaries": "#eab308",
    "activations and temporaries": "#f97316",
    "other tensors": "#d946ef",
    "workspaces and rounding": "#a8a29e",
}


def memory_figures(groups: Groups) -> list[tuple[Figure, Html]]:
    """Each with plain bars, for a front end that does not draw plotly's figures."""
    moment, held = fullest(groups)
    if not held.total:
        return []
    modules: dict[str, Counter[Part]] = defaultdict(Counter)
    for holding in held.holdings:
        modules[".".join(holding.module[:3]) or "outside any module"][holding.part] += holding.size
    largest = sorted(modules.items(), key=lambda item: -item[1].total())[:MOST_MODULES]
    by_module = _treemap(moment, held), _plain_bars(f"The largest modules: {moment}", dict(largest))
    if not any(own.stages for _, own in groups):
        return [by_module]
    stages = {
        f"{stage}, {ranks}": Counter({part: bar.of(part) for part in _COLOURS})
        for (stage, ranks), bar in _by_stage(groups).items()
    }
    return [(_bars(groups), _plain_bars(_BY_STAGE, stages)), by_module]


def _plain_bars(title: str, rows: dict[str, Counter[Part]]) -> Html:
    longest = max((parts.total() for parts in rows.values()), default=0)
    held = [part for part in _COLOURS if any(parts[part] for parts in rows.values())]

    def row(name: str, parts: Counter[Part]) -> tuple[Html, ...]:
        styles = (f"width:{parts[p] / longest:.1%};background:{_COLOURS[p]}" for p in held)
        bar = tag("span.split", (tag("i", style=style) for style in styles))
        return tag("span", name, " "), bar, tag("span", size(parts.total()), " ")

    keys = (tag("span", tag("i", style=f"background:{_COLOURS[p]}"), p, " ") for p in held)
    return tag(
        "div.plain-bars",
        tag("b", title),
        tag("div.splits", (row(name, parts) for name, parts in rows.items())),
        tag("p.parts", keys),
    )


def _figure(title: str, data: list[dict[str, Any]], **layout: Any) -> Figure:
    shared = {
        "title": {"text": escape(title), "x": 0, "xref": "paper", "font": {"size": 13}},
        "margin": {"l": 8, "r": 8, "t": 36, "b": 8},
        "height": 360,
    }
    return themed_figure(data, shared | layout)


def _by_stage(groups: Groups) -> dict[tuple[str, str], Breakdown]:
    """Ranks side by side within each stage."""
    bars: dict[tuple[str, str], Breakdown] = {}
    for ranks, own in groups:
        seen = Counter[str]()
        for stage in own.stages:
            seen[stage.position] += 1
            again = ""
            if seen[stage.position] > 1:
                again = f" ({seen[stage.position]})"
            bars[stage.position + again, name_ranks(ranks)] = stage
    for ranks, own in groups:
        bars["now", name_ranks(ranks)] = own.now
        bars["peak", name_ranks(ranks)] = own.peak or own.now
    return bars


def _bars(groups: Groups) -> Figure:
    bars = _by_stage(groups)
    tallest = max(bar.total for bar in bars.values())
    if tallest >= 2**31:
        unit, scale = ("GiB", 2**30)
    else:
        unit, scale = ("MiB", 2**20)
    stages, ranks_shown = (list(map(escape, labels)) for labels in zip(*bars, strict=True))
    data = [
        {
            "type": "bar",
            "name": part,
            "x": [stages, ranks_shown] if len(groups) > 1 else stages,
            "y": [bar.of(part) / scale for bar in bars.values()],
            "customdata": [size(bar.of(part)) for bar in bars.values()],
            "hovertemplate": f"{part}: %{{customdata}}<extra></extra>",
            "marker": {"color": colour},
        }
        for part, colour in _COLOURS.items()
        if any(bar.of(part) for bar in bars.values())
    ]
    limits = {own.limit for _, own in groups if own.limit and own.limit < 3 * tallest}
    return _figure(
        _BY_STAGE,
        data,
        barmode="stack",
        showlegend=True,
        xaxis={"automargin": True},
        yaxis={"ticksuffix": f" {unit}", "automargin": True, "gridcolor": "rgba(128,128,128,.2)"},
        annotations=[_limit_label(limit, scale) for limit in limits],
        shapes=[_limit_line(limit / scale) for limit in limits],
    )


def _limit_line(height: float) -> dict[str, Any]:
    place = {"xref": "paper", "x0": 0, "x1": 1, "y0": height, "y1": height}
    line = {"color": "#ef4444", "dash": "dash", "width": 1}
    return {"type": "line", **place, "line": line}


def _limit_label(limit: int, scale: int) -> dict[str, Any]:
    place = {"xref": "paper", "x": 0, "xanchor": "left", "y": limit / scale, "yanchor": "top"}
    return {"text": f"limit: {size(limit)}", **place, "showarrow": False}


def _treemap(moment: str, held: Breakdown) -> Figure:
    """Modules are frames, and their parts fill them in the colours of the bars."""
    boxes: dict[tuple[str, ...], Counter[Part]] = {}
    for holding in held.holdings:
        path = ("all tensors", *(holding.module or ["outside any module"]), holding.part)
        for depth in range(1, len(path) + 1):
            boxes.setdefault(path[:depth], Counter())[holding.part] += holding.size
    ids = {path: str(number) for number, path in enumerate(boxes)}
    treemap = {
        "type": "treemap",
        "ids": list(ids.values()),
        "parents": [ids.get(path[:-1], "") for path in boxes],
        "labels": [escape(path[-1]) for path in boxes],
        "values": [parts.total() for parts in boxes.values()],
        "text": [size(parts.total()) for parts in boxes.values()],
        "marker": {
            "colors": [_box_colour(path, parts) for path, parts in boxes.items()],
            "line": {"color": INK, "width": 1},
        },
        "branchvalues": "total",
        "hovertemplate": "%{currentPath}%{label}: %{text}<extra></extra>",
        "textfont": {"color": "white"},
    }
    return _figure(f"By module: {moment}. Click a box to look inside", [treemap], height=420)


def _box_colour(path: tuple[str, ...], parts: Counter[Part]) -> str:
    part = next(iter(parts))
    if path[-1] == part:
        return _COLOURS[part]
    return "#334155"
