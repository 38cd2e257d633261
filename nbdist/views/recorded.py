"""What a recording has kept of the ranks' frames: the source, the variables and the stacks."""

from collections.abc import Iterator
from typing import NamedTuple

from nbdist.common.grouping import group_by_value
from nbdist.common.wording import clip, name_ranks
from nbdist.protocol.records import Frame
from nbdist.protocol.source import FrameKey, FrameVariables
from nbdist.state import RunState
from nbdist.views.markup import Html, asset, joined, tag
from nbdist.views.phrases import brief_ranks
from nbdist.views.source.tables import grouped, variables_html
from nbdist.views.stacks import stacks_text

AROUND = 3  # lines of source
MOST_PLACES = 4  # in one function
MOST_PRINTED = 12  # variables of a frame
LONGEST_PRINTED = 100


class SharedFrame(NamedTuple):
    key: FrameKey
    of_ranks: dict[int, FrameVariables]

    @property
    def title(self) -> str:
        places = group_by_value({rank: str(own.frame) for rank, own in self.of_ranks.items()})
        named = (f"{place} on {name_ranks(ranks)}" for place, ranks in places.items())
        return f"Variables of {self.key.function}, at {'; '.join(list(named)[:MOST_PLACES])}"


def _shared_frames(state: RunState) -> list[SharedFrame]:
    """The culprit's innermost first."""
    culprits = state.verdict.ranks if state.verdict else []
    frames: dict[FrameKey, dict[int, FrameVariables]] = {}
    for rank in sorted(state.ranks, key=lambda rank: rank.rank not in culprits):
        for own in rank.frames_read.variables if rank.frames_read else ():
            frames.setdefault(own.key, {})[rank.rank] = own
    return [SharedFrame(key, dict(sorted(own.items()))) for key, own in frames.items()]


def frames_html(state: RunState) -> Html:
    """Empty while the ranks can still be asked."""
    stacks = {rank.rank: rank.last_stacks for rank in state.ranks}
    if state.recording is None or not any(stacks.values()):
        return Html()
    parts = [_frame_html(state, frame, not i) for i, frame in enumerate(_shared_frames(state))]
    stack_tree = tag("summary", "Stacks"), tag("pre", stacks_text(stacks))
    style = tag("style", asset("source.css"))
    return joined(style, parts, tag("details.source.recorded", stack_tree))


def _frame_html(state: RunState, frame: SharedFrame, unfolded: bool) -> Html:
    variables = {rank: own.variables for rank, own in frame.of_ranks.items()}
    lines = list(_source_lines(state, {rank: own.frame for rank, own in frame.of_ranks.items()}))
    columns = (
        tag("div", lines, data_part="listing"),
        tag("div.beside", tag("div", variables_html(variables, ""), data_part="variables")),
    )
    content = tag("summary", frame.title), tag("div.columns", columns)
    return tag("details.source.recorded", content, open="" if unfolded else None)


def _source_lines(state: RunState, frames: dict[int, Frame]) -> Iterator[Html]:
    places = dict(
        list(group_by_value({r: f.line for r, f in frames.items()}).items())[:MOST_PLACES]
    )
    first = next(iter(frames.values()))
    code = {frame.line: frame.code for frame in frames.values()}
    if first.file in state.sources:
        code = dict(enumerate(state.sources[first.file].split("\n"), 1))
    near = {line + offset for line in places for offset in range(-AROUND, AROUND + 1)}
    for number in sorted(near & code.keys()):
        ranks = brief_ranks(places[number]) if number in places else None
        parts = tag("span.gutter", str(number)), tag("span.code", code[number])
        yield tag("div", parts, data_line=number, data_ranks=ranks)


def frames_text(state: RunState) -> str:
    """The innermost frame's variables, and first those that differ."""
    if state.recording is None or not (frames := _shared_frames(state)):
        return ""
    rows = grouped({rank: own.variables for rank, own in frames[0].of_ranks.items()})
    lines = [frames[0].title]
    for name, values in list(rows.items())[:MOST_PRINTED]:
        if len(values) == 1:
            lines.append(f"  {name} = {clip(values[0].text, LONGEST_PRINTED)}")
            continue
        for value in values[:MOST_PLACES]:
            text = clip(value.text, LONGEST_PRINTED)
            lines.append(f"  {name} = {text}  ({name_ranks(value.ranks)})")
    return "\n".join(lines)
