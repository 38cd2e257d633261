"""Verdicts, steps and the dashboard as plain text."""

from collections.abc import Iterable, Iterator, Sequence
from textwrap import indent

from nbdist.common.units import size
from nbdist.protocol.verdict import Verdict
from nbdist.state import RunState
from nbdist.views.gauges import Gauge, Gauges, gauges
from nbdist.views.grid import grid, short_name
from nbdist.views.outputs import excerpts
from nbdist.views.phrases import SYMBOLS, headline, subtitle, tone_of, verdict_labels
from nbdist.views.rank_summaries import RankSummary, rank_summaries
from nbdist.views.recorded import frames_text
from nbdist.views.timeline.summary import summary_text

_BAR_WIDTH = 10


def verdict_text(verdict: Verdict) -> str:
    rows = [
        ("Verdict", " · ".join(verdict_labels(verdict))),
        ("Evidence", "\n".join(verdict.evidence)),
        ("Fix", "\n".join(verdict.fixes)),
        ("Checked", "\n".join(verdict.checked) if verdict.outcome == "ok" else ""),
    ]
    lines = [f"{SYMBOLS[tone_of(verdict)]} {verdict.summary}", *_labelled(rows)]
    for finding in verdict.also:
        lines += ["", f"Also: {verdict_text(finding)}"]
    return "\n".join(lines)


def step_text(state: RunState) -> str:
    """Where the ranks stand once they have settled. The verdict is shown apart."""
    return "\n".join(map(_situation_text, rank_summaries(state)))


def status_text(state: RunState) -> str:
    """All that the dashboard shows, but for the plot."""
    findings = list(state.warnings)
    if state.verdict:
        findings.append(state.verdict)
    findings += state.remarks
    paragraphs = [
        heading_text(state),
        grid_text(state),
        *map(verdict_text, findings),
        gauges_text(gauges(state)),
        step_text(state),
        frames_text(state),
        summary_text(state),
        output_text(state, lines=5),
    ]
    return "\n\n".join(filter(None, paragraphs))


def heading_text(state: RunState) -> str:
    status = " ".join(headline(state)).rstrip()
    lines = []
    if state.command not in ("", state.title):
        lines.append(state.command)
    lines += [f"Note: {notice}" for notice in state.notices]
    return "\n".join([f"{state.title} · {subtitle(state)} · {status}", *lines])


def grid_text(state: RunState) -> str:
    found = grid(state)
    rows = [["", *map(short_name, found.stages), "now"]]
    for row in found.rows:
        cells = [f"{SYMBOLS[cell.tone]} {cell.time}".rstrip() for cell in row.cells]
        if row.host:
            label = f"{row.label} ({row.host})"
        else:
            label = row.label
        rows.append([label, *cells, f"{row.activity}  {row.where or ''}"])
    return "\n".join(aligned(rows))


def gauges_text(found: Gauges) -> str:
    rows = [[g.name, _bar(g), g.reading, "; ".join(_gauge_details(g))] for g in found.shown]
    return "\n".join([found.title, *(f"  {line}" for line in [*aligned(rows), *found.notes])])


def output_text(state: RunState, lines: int) -> str:
    return "\n".join(
        "\n".join([f"Output: {excerpt.title}", *(f"  {line}" for line in excerpt.lines)])
        for excerpt in excerpts(state, lines)
    )


def _situation_text(situation: RankSummary) -> str:
    lines = [f"{SYMBOLS[situation.tone]} {situation.title}", *_labelled(situation.facts)]
    if situation.trace:
        lines.append(indent(situation.trace, "  "))
    return "\n".join(lines)


def _labelled(rows: Iterable[tuple[str, str]]) -> list[str]:
    return aligned(
        [
            ["", "" if index else label, line]
            for label, value in rows
            for index, line in enumerate(value.splitlines())
        ]
    )


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _bar(gauge: Gauge) -> str:
    if gauge.used is None or not gauge.total:
        return ""
    others = sum(share.bytes for share in gauge.shares if share.holder == "other")
    ours, used = (round(_BAR_WIDTH * n / gauge.total) for n in (gauge.used - others, gauge.used))
    return ("█" * ours).ljust(used, "▓").ljust(_BAR_WIDTH, "░")


def _gauge_details(gauge: Gauge) -> Iterator[str]:
    if gauge.detail:
        yield gauge.detail
    if gauge.utilisation is not None:
        yield f"{gauge.utilisation}% busy"
    if shares := [f"{share.label} {size(share.bytes)}" for share in gauge.shares if share.label]:
        yield ", ".join(shares)
    if gauge.limit:
        yield f"limit on tensor bytes {size(gauge.limit)}"
    yield from gauge.problems
