"""The stacks and the variables beside the source."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from nbdist.common.grouping import group_by_value
from nbdist.common.wording import clip, counted
from nbdist.protocol.source import FrameKey, RankStack, Variable, keys_of
from nbdist.views.markup import Html, joined, tag
from nbdist.views.phrases import brief_ranks

MOST_GROUPS = 4  # of ranks, for one variable or with a stack of their own
LONGEST_VALUE = 400


class Value(NamedTuple):
    ranks: list[int]
    text: str


def grouped(variables: Mapping[int, Sequence[Variable]]) -> dict[str, list[Value]]:
    """Each name's values, the rarest last. The names whose values differ come first."""
    by_name = {rank: {v.name: v for v in own} for rank, own in sorted(variables.items())}
    rows = {}
    for name in dict.fromkeys(name for own in by_name.values() for name in own):
        held = {rank: own.get(name) for rank, own in by_name.items()}
        groups = group_by_value({rank: v and v.digest for rank, v in held.items()}).values()
        values = [Value(ranks, _text([held[rank] for rank in ranks])) for ranks in groups]
        rows[name] = sorted(values, key=lambda value: -len(value.ranks))
    return dict(sorted(rows.items(), key=lambda row: len(row[1]) == 1))


def _text(equal: Sequence[Variable | None]) -> str:
    if equal[0] is None:
        return "not defined"
    devices = list(dict.fromkeys(v.device for v in equal if v and v.device))
    if len(devices) > 2:
        devices = [f"{devices[0]} … {devices[-1]}"]
    text = clip(equal[0].text, LONGEST_VALUE)
    return f"{text} on {', '.join(devices)}" if devices else text


def variables_html(variables: Mapping[int, Sequence[Variable]], note: str) -> Html:
    rows = [row for name, values in grouped(variables).items() for row in _rows(name, values)]
    return joined(tag("table", rows) if rows else None, tag("p.faint", note) if note else None)


def _rows(name: str, values: list[Value]) -> Iterator[Html]:
    if len(values) == 1:
        cells = tag("th", name), tag("td", _cell(values[0].text), colspan=2)
        yield tag("tr", cells, data_variable=name)
        return
    cells_of = [(brief_ranks(value.ranks), value.text) for value in values]
    if len(values) > MOST_GROUPS:
        others = [rank for value in values[MOST_GROUPS - 1 : -1] for rank in value.ranks]
        rest = (brief_ranks(others), counted(len(values) - MOST_GROUPS, "other value"))
        cells_of[MOST_GROUPS - 1 : -1] = [rest]
    for index, (ranks, text) in enumerate(cells_of):
        head = None if index else tag("th", name, rowspan=len(cells_of))
        yield tag(
            "tr.differs", head, tag("td.ranks", ranks), tag("td", _cell(text)), data_variable=name
        )


def _cell(text: str) -> Html:
    return tag("div", text, title=text)


def stacks_html(stacks: Mapping[int, RankStack], chosen: FrameKey | None) -> Html:
    """The innermost frame first. Ranks in the same functions share a list, at whichever lines."""
    groups = group_by_value({rank: tuple(keys_of(stack.frames)) for rank, stack in stacks.items()})
    shown = sorted(groups.items(), key=lambda group: chosen not in group[0])[:MOST_GROUPS]
    lists = []
    for keys, ranks in sorted(shown, key=lambda group: group[1]):
        links = [
            tag(
                "a.user" if frame.user else "a",
                f"{frame.function} ",
                tag("span.faint", str(frame)),
                title=frame.file,
                data_rank=ranks[0],
                data_frame=index,
                aria_current="true" if keys[index] == chosen else None,
            )
            for index, frame in enumerate(stacks[ranks[0]].frames)
        ]
        if links:
            lists.append(joined(tag("p.caption", f"Stack of {brief_ranks(ranks)}"), links[::-1]))
    return joined(lists)
