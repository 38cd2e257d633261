"""Ranks grouped by value, as text and as HTML."""

from nbdist.common.grouping import group_by_value
from nbdist.common.wording import name_ranks
from nbdist.operations.compare import Comparison, EqualRanks
from nbdist.views.html import table
from nbdist.views.markup import Html, joined, tag
from nbdist.views.text import aligned

MAX_GROUPS = 16
MAX_PARTS = 8  # for each group
MAX_DEVICES = 4

Rows = list[list[str]]


def comparison_text(comparison: Comparison) -> str:
    tables = ["\n".join(f"  {line}" for line in aligned(rows)) for rows in _tables(comparison)]
    return "\n".join([_headline(comparison), "\n\n".join(tables), *comparison.notes])


def comparison_html(comparison: Comparison) -> Html:
    return joined(
        tag("p", tag("b", _headline(comparison))),
        map(table, _tables(comparison)),
        (tag("p", note) for note in comparison.notes),
    )


def _headline(comparison: Comparison) -> str:
    expression, groups = comparison.expression, comparison.groups
    if len(groups) > 1:
        return f"≠ {expression} has {len(groups)} different values."
    if comparison.errors:
        return f"≠ {expression} has a value only on {name_ranks(groups[0].ranks)}."
    if comparison.unread:
        return f"? {expression} could not be read in full, so it may differ between the ranks."
    return f"✓ {expression} is the same on {name_ranks(groups[0].ranks)}."


def _tables(comparison: Comparison) -> list[Rows]:
    tables = [_without_empty_columns(rows) for rows in (_values(comparison), _parts(comparison))]
    return [rows for rows in tables if len(rows) > 1]


def _values(comparison: Comparison) -> Rows:
    first, shown = comparison.groups[0], comparison.groups[:MAX_GROUPS]
    difference = f"largest difference from {name_ranks(first.ranks)}"
    rows = [["ranks", "value", "device", "NaN", "inf", difference], *map(_value, shown)]
    if rest := [rank for group in comparison.groups[MAX_GROUPS:] for rank in group.ranks]:
        rows.append([name_ranks(rest), f"{len(comparison.groups) - MAX_GROUPS} more values"])
    rows += [[name_ranks(ranks), text] for text, ranks in group_by_value(comparison.errors).items()]
    return [row + [""] * (len(rows[0]) - len(row)) for row in rows]


def _value(group: EqualRanks) -> list[str]:
    more = ""
    if len(group.devices) > MAX_DEVICES:
        more = ", …"
    nans = ""
    if group.devices:
        nans = f"{group.nans:,}"
    infs = ""
    if group.infs:
        infs = f"{group.infs:,}"
    return [
        name_ranks(group.ranks),
        group.summary,
        ", ".join(group.devices[:MAX_DEVICES]) + more,
        nans,
        infs,
        _number(group.largest_difference),
    ]


def _parts(comparison: Comparison) -> Rows:
    expected = f"on {name_ranks(comparison.groups[0].ranks)}"
    rows = [["ranks", "differ in", "value", expected, "largest difference"]]
    for group in comparison.groups[1:MAX_GROUPS]:
        parts, ranks = [part for part in group.differences if part.path], name_ranks(group.ranks)
        rows += [
            [ranks, p.path, p.value, p.expected, _number(p.largest)] for p in parts[:MAX_PARTS]
        ]
        if len(parts) > MAX_PARTS:
            rows.append([ranks, f"and {len(parts) - MAX_PARTS} more", "", "", ""])
    return rows


def _without_empty_columns(rows: Rows) -> Rows:
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    return [list(row) for row in zip(*columns, strict=True)]


def _number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.6g}"
