"""Leaves out of a recording what no view would show, so that a long run stays small."""

import re
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from nbdist.protocol import events as ev
from nbdist.protocol.run_events import Entry, Judged
from nbdist.protocol.steps import Steps

# They come for as long as a run lasts.
ROUTINE = (ev.Output, ev.RankStatus, ev.Sampled, Steps, Judged)

_OVERWRITTEN = re.compile(r"^[^\n]*\r(?=[^\r\n])", re.MULTILINE)


def for_views(entry: Entry) -> Entry | None:
    """Without what only the rules read, and what goes to the cell that asked for it."""
    match event := entry.event:
        case ev.Displayed():
            return None
        case ev.Answered():
            return entry._replace(event=ev.Answered(event.request))
        case ev.RankStatus() if event.collectives:
            return entry._replace(event=replace(event, collectives=()))
    return entry


def causes_of(judged: Judged) -> list[tuple[str, str | None]]:
    found = [judged.verdict, *judged.verdict.also] if judged.verdict else []
    return [(verdict.outcome, verdict.cause) for verdict in found]


def merged(entries: Iterable[Entry], kinds: tuple[type, ...]) -> Iterator[Entry]:
    """One entry for each source's events of these kinds, as far as no other event is between."""
    alike: dict[object, list[Entry]] = {}
    for entry in entries:
        if isinstance(entry.event, kinds):
            key = (type(entry.event), entry.node, entry.rank)
            alike[key] = alike.pop(key, [])  # it goes where its last one is
            alike[key].append(entry)
        else:
            yield from map(_as_one, alike.values())
            alike.clear()
            yield entry
    yield from map(_as_one, alike.values())


def _as_one(entries: list[Entry]) -> Entry:
    last = entries[-1]
    if output := [entry.event for entry in entries if isinstance(entry.event, ev.Output)]:
        text = _OVERWRITTEN.sub("\r", "".join(event.text for event in output))
        return last._replace(event=replace(output[-1], text=text))
    if batches := [entry.event for entry in entries if isinstance(entry.event, Steps)]:
        return last._replace(event=_all_steps(batches))
    return last


def _all_steps(batches: list[Steps]) -> Steps:
    """Without the replicas' fingerprints and the lines, which only the rules read."""
    latest_first = batches[::-1]
    return replace(
        batches[-1],
        records=tuple(replace(r, replica=None) for batch in batches for r in batch.records),
        lines=(),
        marks=tuple(mark for batch in batches for mark in batch.marks),
        learning=next((batch.learning for batch in latest_first if batch.learning), None),
        final=next((batch.final for batch in latest_first if batch.final), None),
    )
