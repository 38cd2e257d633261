"""Answers for ranks that cannot, because native code holds their GIL."""

import time
from collections.abc import Iterator
from pathlib import Path

from nbdist.protocol import crash_files
from nbdist.protocol.events import SILENT_AFTER, Sampled, Silent


class SilenceWatch:
    def __init__(self) -> None:
        self._heartbeats: dict[int, tuple[int | None, float]] = {}  # with when each was first seen
        self._reported: set[int] = set()

    def check(self, folder: Path, sample: Sampled) -> Iterator[tuple[int, Silent]]:
        """Once for each silence."""
        now = time.monotonic()
        for rank in sample.resident:
            heartbeat = crash_files.last_heartbeat(folder, rank)
            known, since = self._heartbeats.get(rank, (None, now))
            if heartbeat is None or heartbeat != known or rank in sample.suspended:
                self._heartbeats[rank] = heartbeat, now
                self._reported.discard(rank)
            elif now - since > SILENT_AFTER and rank not in self._reported:
                self._reported.add(rank)
                if calls := crash_files.read_collectives(folder, rank):
                    yield rank, Silent(calls)
