"""Verdicts, steps and the parts of the dashboard as HTML."""

import time
from collections.abc import Iterable, Mapping, Sequence

from nbdist.common.units import size
from nbdist.protocol.verdict import Verdict
from nbdist.state import RunState
from nbdist.views import rank_summaries
from nbdist.views.gauges import Gauge, Gauges, gauges, memory_table
from nbdist.views.grid import Row, grid, short_name
from nbdist.views.markup import Content, Html, asset, joined, prose, spaced, tag
from nbdist.views.outputs import Excerpt
from nbdist.views.phrases import SYMBOLS, TONES, Tone, headline, subtitle, tone_of, verdict_labels
from nbdist.views.rank_summaries import RankSummary
from nbdist.views.recorded import frames_html
from nbdist.views.timeline.summary import summary_html


def styled(*content: Content, board: bool = False) -> Html:
    """A fragment that carries its own styles. The last two classes keep MathJax off any `$`."""
    sheets = [asset("findings.css")]
    if board:
        sheets.append(asset("board.css"))
    return tag("div.nbdist.tex2jax_ignore.mathjax_ignore", tag("style", sheets), content)


def verdict_html(verdict: Verdict, *, also: bool = False) -> Html:
    tone = tone_of(verdict)
    rows = [("Evidence", verdict.evidence), ("Fix", verdict.fixes)]
    if verdict.outcome == "ok":
        rows.append(("Checked", verdict.checked))
    chips = [tag("span", label) for label in verdict_labels(verdict)]
    prefix = ""
    if also:
        prefix = "Also: "
    card = tag(
        "div.verdict",
        tag("p.title", _symbol(tone), tag("b", prefix, prose(verdict.summary))),
        tag("p.chips", spaced(chips, joined(tag("i", " ·"), " "))),
        _pairs(
            (name, [tag("div", prose(line)) for line in lines]) for name, lines in rows if lines
        ),
        data_tone=tone,
    )
    return joined(card, (verdict_html(finding, also=True) for finding in verdict.also))


def rank_summaries_html(found: Sequence[RankSummary], *, folded: bool = False) -> Html:
    return joined(_situation(situation, folded) for situation in found)


def sections(state: RunState) -> dict[str, Html]:
    """The parts of the board. A live one is sent only those that changed."""
    verdicts = [*state.remarks, *state.warnings]
    if state.verdict:
        verdicts.insert(0, state.verdict)
    stages = [situation for situation in rank_summaries.standing(state) if situation.facts]
    details = rank_summaries_html(
        rank_summaries.failures(state) + stages, folded=bool(state.verdict)
    )
    return {
        "heading": _heading(state),
        "notices": _notices(state),
        "grid": _grid(state),
        "waits": rank_summaries_html(rank_summaries.waits(state)),
        "gauges": _gauges(gauges(state)),
        "verdict": joined(map(verdict_html, verdicts)),
        "details": joined(details, frames_html(state)),
        "steps": summary_html(state),
        "memory": table(memory_table(state)),
    }


def board(parts: Mapping[str, Content], drawers: Mapping[str, Content], tabs: str | None) -> Html:
    """The layout that the live dashboard, its saved copy and the report share.

    `tabs` names the drawers as a group, of which one opens at a time. With None, all stand open.
    """

    def slot(name: str) -> Html:
        return tag("div", parts.get(name), data_slot=name)

    def drawer(name: str) -> Html:
        content = tag("summary", name), tag("div.drawer", drawers[name])
        return tag("details", content, name=tabs, open=None if tabs else "")

    return tag(
        "div.board",
        slot("age"),
        tag("div.top", slot("heading"), slot("controls")),
        map(slot, ("problem", "notices", "grid", "waits", "verdict")),
        tag("div.usage", slot("gauges"), slot("plot")),
        slot("details"),
        tag("div.usage.timeline", slot("curves"), slot("steps")),
        parts.get("source"),
        tag("div.drawers", (drawer(name) for name in drawers if drawers[name])),
    )


def snapshot_parts(*, may_change: bool) -> dict[str, Content]:
    """What makes a board say that it is a copy. No script runs in one, so it says so always."""
    taken = time.strftime("%Y-%m-%d %H:%M:%S %Z")
    if not may_change:
        return {"controls": tag("span.faint.small", f"Snapshot from {taken}")}
    needs = (
        "The live view needs the kernel that ran this cell, and anywidget in the Jupyter "
        "server's environment."
    )
    return {"age": (tag("b", f"Not live: a snapshot from {taken}."), " ", needs)}


def saved_copy(key: str, *content: Content, beside_widget: bool) -> str:
    """It is hidden while the widget with the same key is on the page."""
    element = "div.nbdist-static-copy" if beside_widget else "div"
    return str(tag(element, styled(*content, board=True), data_nbdist_copy=key))


def output_html(excerpts: Sequence[Excerpt]) -> Html:
    return joined(
        tag(
            "div.excerpt",
            tag("p.faint", excerpt.title),
            tag("pre", "\n".join(excerpt.lines)) if excerpt.lines else None,
            data_ranks=" ".join(map(str, excerpt.ranks)),
        )
        for excerpt in excerpts
    )


def table(rows: Sequence[Sequence[str]]) -> Html:
    """The first row names the columns."""
    body = (tag("tr", (tag("td", cell) for cell in row)) for row in rows[1:])
    return tag("table.figures", tag("tr", (tag("th", name) for name in rows[0])), body)


def _symbol(tone: Tone) -> Html:
    return joined(tag("span.symbol", SYMBOLS[tone], data_tone=tone), " ")


def _pairs(rows: Iterable[tuple[str, Content]]) -> Html | None:
    written = [tag("tr", tag("th", name), tag("td", value)) for name, value in rows]
    return tag("table.pairs", written) if written else None


def _situation(situation: RankSummary, folded: bool) -> Html:
    title = (_symbol(situation.tone), situation.title)
    if not situation.trace:
        return tag("div.situation", tag("p.title", title), _pairs(situation.facts))
    summary, trace = tag("summary.title", title), tag("pre", situation.trace)
    return tag("details.situation", summary, trace, open=None if folded else "")


def _heading(state: RunState) -> Html:
    tone, (status, detail) = TONES[state.status], headline(state)
    if state.stopped and tone == "bad":
        tone = "quiet"
    words = _symbol(tone), tag("b", status), f" {detail}"
    name = tag("b.name", state.title), tag("span.faint", subtitle(state))
    return spaced([*name, tag("span.status", words, data_tone=tone)])


def _notices(state: RunState) -> Html:
    command = state.command
    command_line = None
    if command and command != state.title:
        command_line = tag("p.command", command)
    return joined(
        command_line,
        (tag("p.notice", tag("b", "Note "), prose(notice)) for notice in state.notices),
    )


def _grid(state: RunState) -> Html:
    found = grid(state)
    names = [tag("th", short_name(stage), title=stage) for stage in found.stages]
    head = tag("tr", tag("th"), names, tag("th.now", "now"))
    return tag("table.stages", head, (_row(row, found.stages) for row in found.rows))


def _row(row: Row, stages: Sequence[str]) -> Html:
    cells = (
        tag("td", tag("span.step", _symbol(c.tone), c.time, data_tone=c.tone), data_stage=stage)
        for stage, c in zip(stages, row.cells, strict=True)
    )
    where = None
    if row.where:
        where = tag("code", str(row.where), title=row.where.code.strip())
    host = None
    if row.host:
        host = tag("span.faint", row.host)
    return tag(
        "tr",
        tag("th", spaced([row.label, host])),
        cells,
        tag("td.now", _symbol(row.tone), spaced([row.activity, where]), data_tone=row.tone),
    )


def _gauges(found: Gauges) -> Html:
    # Host memory has no natural end, so its bars share a round one that seldom changes.
    largest = max((max(g.used or 0, g.limit or 0) for g in found.shown if not g.total), default=0)
    step = 2 ** max(largest.bit_length() - 2, 0)
    scale = (largest // step + 1) * step
    return joined(
        tag("p.caption", found.title),
        (_gauge(gauge, gauge.total or scale) for gauge in found.shown),
        (tag("p.faint.small", note) for note in found.notes),
    )


def _gauge(gauge: Gauge, scale: int) -> Html:
    busy = None
    if gauge.utilisation is not None:
        busy = f"{gauge.utilisation}% busy"
    detail = tag("span.faint", spaced([busy, gauge.detail], " · "))
    bar = [
        tag("span", data_holder=share.holder, style=f"width:{share.bytes / scale:.1%}")
        for share in gauge.shares
    ]
    keys = [
        tag("span", tag("i", data_holder=share.holder), f"{share.label} {size(share.bytes)}")
        for share in gauge.shares
        if share.label
    ]
    if gauge.limit:
        bar.append(tag("span.limit", style=f"left:{min(gauge.limit / scale, 1):.1%}"))
        keys.append(tag("span", tag("i.limit"), f"limit on tensor bytes {size(gauge.limit)}"))
    legend = None
    if keys:
        legend = tag("p.keys", spaced(keys))
    return tag(
        "div.gauge",
        tag("p", spaced([tag("b", gauge.name), detail, tag("span.reading", gauge.reading)])),
        tag("div.bar", bar),
        legend,
        (tag("p.small", _symbol("warn"), problem) for problem in gauge.problems),
    )
