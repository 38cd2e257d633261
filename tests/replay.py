"""Checks that a run's state is a fold over its events."""

import contextlib
from collections import deque

from nbdist.diagnose.live import Judge
from nbdist.protocol import framing
from nbdist.protocol.events import Event
from nbdist.protocol.run_events import Judged, RunEvent, RunStarted
from nbdist.state import replay


@contextlib.contextmanager
def replayed(cluster):
    """The last run that the block starts is replayed from bytes, and judged again from scratch."""
    entries = []

    def keep(entry):
        if isinstance(entry.event, RunStarted):
            entries.clear()
        family = Event if isinstance(entry.event, Event) else RunEvent
        entries.append(entry._replace(event=framing.decode(framing.encode(entry.event), family)))

    cluster.listen(keep)
    try:
        yield
        with cluster.lock:
            again = replay(entries)
            again.advance(cluster.state.now)
            assert contents(again) == contents(cluster.state)
            last = max(i for i, entry in enumerate(entries) if isinstance(entry.event, Judged))
            unjudged = replay(e for e in entries[:last] if not isinstance(e.event, Judged))
            unjudged.advance(entries[last].time)
            assert Judge(cluster.spec.options.hang_timeout).review(unjudged)[1] == again.verdict
    finally:
        cluster.unlisten(keep)


def contents(value):
    """Plain data, for objects that have no equality of their own."""
    if isinstance(value, dict):
        return {key: contents(item) for key, item in value.items()}
    if isinstance(value, list | tuple | deque):
        return [contents(item) for item in value]
    if hasattr(value, "__dict__"):
        return contents(vars(value))
    if isinstance(value, set):
        return value
    return repr(value)  # so that NaN equals NaN
