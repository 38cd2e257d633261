"""Keeps the Source pane up to date, and does what is clicked in it."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from nbdist.cluster.planning import is_at_a_line, standing_ranks
from nbdist.common.log import describe_bug
from nbdist.common.wording import name_ranks, sentence
from nbdist.errors import NbdistError
from nbdist.protocol.source import FrameKey, Listing, RankStack, Variable, keys_of
from nbdist.state import RunState
from nbdist.views.markup import Html
from nbdist.views.phrases import brief_ranks
from nbdist.views.source.tables import stacks_html, variables_html

if TYPE_CHECKING:
    from nbdist.cluster import ClusterCore

Answer = TypeVar("Answer")

MOST_ASKED = 64  # ranks
PATIENCE = 15.0  # seconds


@dataclass(frozen=True)
class _Reading:
    """What the ranks said at one moment."""

    moment: object = None
    stacks: dict[int, RankStack] = field(default_factory=dict)
    chosen: FrameKey | None = None
    line: int | None = None
    stacks_html: str = ""
    variables_html: str = ""


class SourcePane:
    """The ranks are asked only while it is open, and on a thread of its own."""

    def __init__(self, cluster: "ClusterCore", changed: Callable[[], None]) -> None:
        self._cluster, self._changed = cluster, changed
        self._open = False
        self._revealed: object = None  # the latest stop for which it has opened by itself
        self._reveals = 0
        self._clicked: tuple[object, int, FrameKey] | None = None  # a stop, a rank and its frame
        self._reading = _Reading()
        self._asked: object = None
        self._asking = threading.Lock()
        self._listed: tuple[object, str, Html] = (None, "", Html())  # a run, a file and its lines
        self._problem = ""

    def hear(self, message: dict[str, Any]) -> None:
        self._problem = ""
        if "open" in message:
            self._open = bool(message["open"])
        elif "toggle" in message:
            self._in_background(lambda: self._toggle(message["file"], message["toggle"]))
        elif stack := self._reading.stacks.get(message["rank"]):
            keys = dict(enumerate(keys_of(stack.frames)))
            if key := keys.get(message["frame"]):
                with self._cluster.lock:
                    self._clicked = _stop_of(self._cluster.state), message["rank"], key

    def traits(self) -> dict[str, Any]:
        """Call it under the cluster's lock."""
        state = self._cluster.state
        stop = _stop_of(state)
        if stop != self._revealed and any(map(is_at_a_line, state.ranks)):
            self._revealed, self._open = stop, True
            self._reveals += 1
        moment = (stop, self._clicked, [rank.resting_since for rank in state.ranks])
        in_cell = any(rank.cell is not None for rank in state.ranks)
        can_ask = any(rank.alive and rank.phase != "starting" for rank in state.ranks)
        is_due = self._open and can_ask and not in_cell and moment != self._asked
        if is_due and self._asking.acquire(blocking=False):
            self._asked = moment
            self._in_background(lambda: self._read(stop))
        _, file, listing = self._listed
        reading = self._reading
        current = reading.moment == stop
        breaks = defaultdict(list)
        for point in state.breakpoints:
            if point.line is not None and point.line.file == file:
                breaks[str(point.line.line)].append(str(point))
        source = {
            "file": file,
            "open": self._open,
            "reveals": self._reveals,
            "line": reading.line if current else None,
            "marks": _marks(state, reading if current else _Reading(), file),
            "breaks": {line: "\n".join(texts) for line, texts in breaks.items()},
            "others": [str(p) for p in state.breakpoints if not (p.line and p.line.file == file)],
            "stack": reading.stacks_html,
            "variables": reading.variables_html,
            "stale": not current,
            "problem": self._cluster.secrets.mask_known(self._problem),
        }
        return {"listing": listing, "source_pane": source}

    def _in_background(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except NbdistError as error:
                self._problem = str(error)
            except Exception as error:  # no cell is there to show it
                self._problem = describe_bug("The Source pane failed", error)
            self._changed()

        threading.Thread(target=run, name="nbdist-source", daemon=True).start()

    def _toggle(self, file: str, line: int) -> None:
        cluster = self._cluster
        place = cluster.locate(file, line)
        here = [point for point in cluster.state.breakpoints if point.line == place]
        for point in here:
            cluster.clear_breaks(point.number)
        if not here:
            cluster.break_at(f"{place.file}:{place.line}")

    def _read(self, stop: object) -> None:
        try:
            self._reading = self._ask_ranks(stop)
        finally:
            self._asking.release()

    def _ask_ranks(self, stop: object) -> _Reading:
        with self._cluster.lock:
            state = self._cluster.state
            still = standing_ranks(state)
            running_in = next((rank.where.file for rank in state.ranks if rank.where), None)
        stacks = self._ask("stack", RankStack, still[:MOST_ASKED])
        rank, chosen = self._choose(stop, stacks)
        if chosen is None:
            if self._listed[0] is not state:
                self._list(state, running_in)
            note = "Variables are shown while the ranks are paused in the script."
            return _Reading(stop, variables_html=variables_html({}, note))
        if self._listed[0] is not state or self._listed[1] != chosen.file:
            self._list(state, chosen.file)
        line = stacks[rank].frames[keys_of(stacks[rank].frames).index(chosen)].line
        inside = [rank for rank, stack in stacks.items() if chosen in keys_of(stack.frames)]
        caveats: list[str] = []
        frame = msgspec.to_builtins(chosen)
        variables = self._ask("variables", list[Variable], inside, caveats, frame=frame)
        if absent := [rank.rank for rank in state.ranks if rank.rank not in variables]:
            caveats.append(
                f"Not shown: {brief_ranks(absent)}. This has up to {MOST_ASKED} of the ranks that "
                f"are stopped in {chosen.function}."
            )
        tables = stacks_html(stacks, chosen), variables_html(variables, " ".join(caveats))
        return _Reading(stop, stacks, chosen, line, *tables)

    def _choose(self, stop: object, stacks: dict[int, RankStack]) -> tuple[int, FrameKey | None]:
        if self._clicked is not None and self._clicked[0] == stop:
            _, rank, key = self._clicked
            if rank in stacks and key in keys_of(stacks[rank].frames):
                return rank, key
        for rank, stack in stacks.items():
            if stack.current is not None:
                return rank, keys_of(stack.frames)[stack.current]
        return 0, None

    def _ask(
        self,
        question: str,
        kind: type[Answer],
        ranks: list[int],
        caveats: list[str] | None = None,
        **arguments: Any,
    ) -> dict[int, Answer]:
        """The answers, in the order of `ranks`."""
        request = self._cluster.peek(question, ranks, PATIENCE, **arguments)
        with self._cluster.lock:
            if caveats is not None:
                caveats += request.caveats
                for rank, error in list(request.errors.items())[:1]:
                    caveats.append(f"{sentence(name_ranks([rank]))}: {error.message}")
            values = {rank: reply.value for rank, reply in request.replies.items()}
        return {r: msgspec.convert(values[r], kind) for r in ranks if values.get(r) is not None}

    def _list(self, state: RunState, file: str | None) -> None:
        from nbdist.views.source.listing import listing_html  # pygments' lexer is slow to build

        if listing := self._cluster.ask_any("listing", Listing, file=file):
            self._listed = state, listing.file, listing_html(listing.text, self._cluster.secrets)


def _stop_of(state: RunState) -> object:
    """It stays the same for as long as the ranks stay where they are."""
    stuck = [(wait.ranks, wait.call.seq) for wait in state.waits if state.status != "running"]
    return id(state), state.stopped, [rank.phase_since for rank in state.ranks], stuck


def _marks(state: RunState, reading: _Reading, file: str) -> dict[str, str]:
    """By line, the ranks that are there: in the chosen frame, or else in this file."""
    lines: dict[int, list[int]] = defaultdict(list)
    for rank in () if state.stopped else state.ranks:
        if stack := reading.stacks.get(rank.rank):
            pairs = zip(keys_of(stack.frames), stack.frames, strict=True)
            chosen = [frame for key, frame in pairs if key == reading.chosen]
            for frame in (chosen or [frame for frame in stack.frames if frame.file == file])[-1:]:
                lines[frame.line].append(rank.rank)
        elif rank.where is not None and _is_same_file(rank.where.file, file):
            lines[rank.where.line].append(rank.rank)
    return {str(line): brief_ranks(ranks) for line, ranks in lines.items()}


def _is_same_file(running: str, listed: str) -> bool:
    return running == listed or running.endswith(os.sep + listed)
