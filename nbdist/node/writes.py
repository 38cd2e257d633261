"""Tells a checkpoint in mid-write from a log, by the files that are open and how they change."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from nbdist.machine.open_files import OpenFile

# Seconds without a change, after which an open file is taken to be merely open.
STILL_WHILE_RUNNING = 10.0  # the script may be gathering or pickling what it will write
STILL_AT_REST = 3.0  # only a thread or a child can be writing

TRICKLE_SECONDS, TRICKLE_BYTES = 30.0, 2**20  # what grows more slowly than this is a log

_LOG_NAME = re.compile(r"\.(log|out|err|txt|csv|tsv|jsonl|lock|wandb)$|tfevents|-(wal|shm)$")


@dataclass
class _History:
    last: OpenFile
    changed_at: float
    grown_at: float
    grown_to: int


class WriteWatch:
    def __init__(self) -> None:
        self._files: dict[str, _History] = {}

    def in_mid_write(
        self, file: OpenFile, now: float, *, running: bool, kept_open: Collection[str]
    ) -> bool:
        """`now` is by the clock of file times. `kept_open` are the rank's word for its logs."""
        if file.appending or file.path in kept_open or _LOG_NAME.search(file.path):
            return False
        first = _History(file, min(file.modified, now), now, file.size)
        history = self._files.setdefault(file.path, first)
        if file != history.last:
            history.last, history.changed_at = file, now
        if abs(file.size - history.grown_to) >= TRICKLE_BYTES:
            history.grown_at, history.grown_to = now, file.size
        patience = STILL_WHILE_RUNNING if running else STILL_AT_REST
        return now - history.changed_at < patience and now - history.grown_at < TRICKLE_SECONDS
