"""What a `%%dist` cell printed, showed and raised, with identical ranks folded together."""

import json
from collections.abc import Iterator
from typing import Any

from IPython.display import DisplayHandle, display

from nbdist.cluster.requests import Reply, Request
from nbdist.common.grouping import group_by_value
from nbdist.common.wording import name_ranks
from nbdist.views.tracebacks import error_text

LIVE_LINES = 20

Bundle = dict[str, Any]


def cell_bundles(request: Request) -> Iterator[Bundle]:
    """Plain text for as long as there is nothing richer, so that a cell's output is one piece."""
    shown = {rank: _key(reply) for rank, reply in request.replies.items()}
    pending: list[str] = []
    for ranks in group_by_value(shown).values():
        reply = request.replies[ranks[0]]
        lines = _printed(reply)
        if lines or reply.displays:
            pending += [f"[{name_ranks(ranks)}]", *lines]
        for bundle in reply.displays:
            if bundle.keys() == {"text/plain"}:
                pending.append(bundle["text/plain"])
            else:
                yield from _text(pending)
                yield bundle
                pending = []
    yield from _text([*pending, *request.caveats])


def errors_text(request: Request) -> str:
    tracebacks = group_by_value({rank: error_text(error) for rank, error in request.errors.items()})
    return "\n\n".join(f"[{name_ranks(ranks)}]\n{text}" for text, ranks in tracebacks.items())


def _key(reply: Reply) -> tuple[tuple[str, ...], str]:
    return tuple(reply.output.lines()), json.dumps(reply.displays, default=repr)


def _printed(reply: Reply) -> list[str]:
    dropped = reply.output.dropped
    if dropped:
        return [f"… {dropped:,} earlier lines are in the rank's log", *reply.output.lines()]
    return reply.output.lines()


def _text(lines: list[str]) -> Iterator[Bundle]:
    if lines:
        yield {"text/plain": "\n".join(lines)}


class CellOutput:
    """Shows the end of a slow cell's output while it runs, and all of it when it is over."""

    def __init__(self, *, live: bool) -> None:
        self._live = live
        self._handle: DisplayHandle | None = None
        self._shown = ""

    def update(self, request: Request) -> None:
        tails = {rank: tuple(r.output.lines()[-LIVE_LINES:]) for rank, r in request.replies.items()}
        parts = [
            (f"[{name_ranks(ranks)}]", *lines)
            for lines, ranks in group_by_value(tails).items()
            if lines
        ]
        text = "\n".join(line for part in parts for line in part)
        if self._live and text != self._shown:
            self._shown = text
            self._put({"text/plain": text})

    def finish(self, request: Request) -> None:
        bundles = list(cell_bundles(request))
        if self._handle is not None and bundles:
            self._put(bundles.pop(0))
        for bundle in bundles:
            if self._live and bundle.keys() != {"text/plain"}:
                display(bundle, raw=True)
            else:
                print(bundle.get("text/plain", ""), flush=True)

    def _put(self, bundle: Bundle) -> None:
        if self._handle is None:
            self._handle = display(bundle, raw=True, display_id=True)
        else:
            self._handle.update(bundle, raw=True)
