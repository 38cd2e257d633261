"""What a node knows of one rank's script, from the events that it passes on."""

import contextlib
import math
import time
from typing import Literal

import psutil

from nbdist.protocol import events as ev

BULK = 2 * 2**20  # bytes between two samples: more than logs, or nbdist itself, write

Phase = Literal["not begun", "running", "interrupted", "paused", "broken off", "ended"]

_PHASE_BY_REASON: dict[str, Phase] = {
    "start": "not begun",
    "interrupt": "interrupted",
    "broken off": "broken off",
}


class Activity:
    def __init__(self) -> None:
        self.phase: Phase = "not begun"
        self.kept_open: tuple[str, ...] = ()
        self.saved_at = -math.inf  # when it was last seen writing something like a checkpoint
        self.failed = False
        self.blocked_since = math.inf
        self._trains = False
        self._written = 0

    def has_ended(self) -> bool:
        return self.phase == "ended"

    def hear(self, event: ev.Event) -> None:
        match event:
            case ev.Resumed():
                self.phase = "running"
            case ev.Paused():
                self.phase = _PHASE_BY_REASON.get(event.reason, "paused")
            case ev.Finished() | ev.Failed():
                self.phase, self.failed = "ended", isinstance(event, ev.Failed)
            case ev.RankStatus():
                self.blocked_since = time.monotonic() if event.blocked else math.inf
            case ev.StageEnded(stage="optimizer_step"):
                self._trains = True
            case ev.KeptOpen():
                self.kept_open = event.paths

    def count_writes(self, pid: int) -> None:
        """Between two files of one checkpoint none is open, so only the bytes tell of it."""
        with contextlib.suppress(psutil.Error, AttributeError, ValueError):  # only Linux counts
            before, self._written = self._written, psutil.Process(pid).io_counters().write_bytes
            if self._trains and self._written - before >= BULK:
                self.saved_at = time.monotonic()
