"""What the ranks' memory holds, as text and as HTML."""

import re
from collections.abc import Iterator
from typing import get_args

from nbdist.common.grouping import group_by_value
from nbdist.common.units import size
from nbdist.common.wording import name_ranks, sentence
from nbdist.diagnose.shared.memory import describe_growth, growth_fix
from nbdist.operations.memory import MemoryReport
from nbdist.protocol.memory import Breakdown, LargeTensor, Part, RankReport
from nbdist.views import html
from nbdist.views.markup import Html, asset, joined, prose, tag
from nbdist.views.text import aligned

MOST_COLUMNS = 4  # groups of ranks

Column = dict[str, int | None]
Rows = list[list[str]]
Groups = list[tuple[list[int], RankReport]]

_TRACK = "Launch with `--track-memory` to see"
_UNTRACKED = {
    False: "These are the tensors that Python can see, which leaves out those that autograd and "
    f"DDP hold. {_TRACK} all of them, the peak, the stages and the lines.",
    True: f"{_TRACK} the parts of the peak, the stages, and the line that made each tensor.",
}


def groups_of(report: MemoryReport) -> Groups:
    """Ranks with the same figures share a column. Of too many, the fullest are kept."""
    keys = {
        rank: repr((own.now.parts, own.peak_bytes, own.limit, own.growth, report.beside.get(rank)))
        for rank, own in report.ranks.items()
    }
    groups = [(ranks, report.ranks[ranks[0]]) for ranks in group_by_value(keys).values()]
    kept = sorted(groups, key=lambda group: -_height(group[1]))[:MOST_COLUMNS]
    return sorted(kept, key=lambda group: group[0])


def fullest(groups: Groups) -> tuple[str, Breakdown]:
    """The fullest moment that is broken down, and what to call it."""
    ranks, own = max(groups, key=lambda group: _height(group[1]))
    if own.peak:
        moment = f"at the peak ({own.peak.position})"
    else:
        moment = "now"
    return f"{name_ranks(ranks)}, {moment}", own.peak or own.now


def memory_text(report: MemoryReport) -> str:
    groups = groups_of(report)
    title, largest = _largest(groups)
    lines = [*_warnings(groups), *aligned(_parts(report, groups))]
    if largest[1:]:
        lines += ["", title, *aligned(largest)]
    return "\n".join([*lines, "", *_notes(report, groups)]).rstrip()


def memory_html(report: MemoryReport) -> Html:
    groups = groups_of(report)
    (title, largest), (head, *parts) = _largest(groups), _parts(report, groups)
    rows = map(_part_row, parts)
    largest_table = None
    if largest[1:]:
        largest_table = tag("div.memory-largest", tag("p", title), html.table(largest))
    return joined(
        tag("style", asset("memory.css")),
        (tag("p.verdict", prose(warning), data_tone="warn") for warning in _warnings(groups)),
        tag("table.memory-parts", tag("tr", (tag("th", name) for name in head)), rows),
        largest_table,
        (tag("p.memory-note", prose(note)) for note in _notes(report, groups)),
    )


def _part_row(row: list[str]) -> Html:
    if row[0].startswith("all "):
        element = "tr.sum"
    else:
        element = "tr"
    return tag(element, (tag("td", cell) for cell in row))


def _height(own: RankReport) -> int:
    return own.peak_bytes or own.now.total


def _columns(report: MemoryReport, groups: Groups) -> Iterator[tuple[str, Column]]:
    for ranks, own in groups:
        if own.limit is None:
            limit = {}
        else:
            limit = {"limit on tensor bytes": own.limit}
        beside = report.beside.get(ranks[0], {})
        yield f"{name_ranks(ranks)} now", {**_column(own.now, own.now.total), **beside, **limit}
        if own.peak_bytes is not None:
            yield "at the peak", {**_column(own.peak, own.peak_bytes), **limit}


def _column(held: Breakdown | None, total: int) -> Column:
    column: dict[str, int | None] = {}
    if held:
        column.update(held.parts.items())
    column["all tensors"] = total
    return column


def _parts(report: MemoryReport, groups: Groups) -> Rows:
    columns = list(_columns(report, groups))
    present = dict.fromkeys(name for _, column in columns for name in column)
    parts = [part for part in get_args(Part) if part in present]
    rows = [["", *(title for title, _ in columns)]]
    for name in dict.fromkeys([*parts, *present]):
        rows.append([name, *(_amount(column, name) for _, column in columns)])
    return rows


def _amount(column: Column, name: str) -> str:
    if name not in column:
        return ""
    if (count := column[name]) is None:
        return "unavailable"
    return size(count)


def _largest(groups: Groups) -> tuple[str, Rows]:
    moment, held = fullest(groups)
    rows = [["size", "tensors", "part", "module", "made at"], *map(_tensor_row, held.largest)]
    located = any(tensor.made_at for tensor in held.largest)
    if not located:
        rows = [row[:-1] for row in rows]
    return f"The largest tensors of {moment}", rows


def _tensor_row(tensor: LargeTensor) -> list[str]:
    several, line = tensor.count > 1, tensor.made_at
    kind = f"{tensor.dtype} {list(tensor.shape)}"
    owner = re.sub(r"^(base_model\.|model\.)+", "", tensor.owner)
    if several:
        description = f"{tensor.count} × {kind}"
    else:
        description = kind
    if several and owner:
        owner += ", …"
    source = ""
    if line:
        source = f"{line}  {line.code[:60]}"
    return [
        size(tensor.size * tensor.count),
        description,
        tensor.part,
        owner,
        source,
    ]


def _warnings(groups: Groups) -> Iterator[str]:
    growths = {rank: own.growth for ranks, own in groups for rank in ranks if own.growth}
    for growth, ranks in group_by_value(growths).items():
        yield f"{sentence(name_ranks(ranks))}: {describe_growth(growth)}. {growth_fix(growth)}."


def _notes(report: MemoryReport, groups: Groups) -> Iterator[str]:
    yield from report.missing
    if fragmented := max(own.allocator.fragmented if own.allocator else 0 for _, own in groups):
        yield (
            f"Up to {size(fragmented)} of the cache is fragmented: it lies between tensors, where "
            "`torch.cuda.empty_cache()` cannot free it."
        )
    if hidden := report.ranks.keys() - {rank for ranks, _ in groups for rank in ranks}:
        yield f"The fullest ranks are shown; `-r` shows {name_ranks(hidden)}."
    if not all(own.tracked for _, own in groups):
        yield _UNTRACKED[report.on_gpu]
    elif not report.on_gpu:
        yield "These ranks run on CPU: the figures are tensor bytes in host memory."
