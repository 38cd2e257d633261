"""Decides when a run is judged again, so that judging takes little of the kernel's time."""

import time

from nbdist.common.log import log_bug
from nbdist.diagnose.live import Judge
from nbdist.diagnose.live.waits import CERTAIN_AFTER
from nbdist.protocol import events as ev
from nbdist.protocol.jobs import JobEnded, LauncherReached
from nbdist.protocol.nodes import Unreachable
from nbdist.protocol.run_events import Judged, RunEvent
from nbdist.state import RunState

INTERVAL = 0.1
REST = 30  # times as long as the last review took, where that is longer
IDLE_INTERVAL = 5.0  # while no rank runs, and only readings of memory come in

# These change what there is to say, so they are judged at once.
DECISIVE = (
    ev.Paused,
    ev.Holding,
    ev.Resumed,
    ev.Finished,
    ev.Failed,
    ev.Exited,
    ev.LaunchFailed,
    ev.Recovered,
    JobEnded,
    LauncherReached,
    Unreachable,
)


class Reviews:
    """Of one run. Use it under the session's lock."""

    def __init__(self, hang_timeout: float | None) -> None:
        self._judge = Judge(hang_timeout)
        self._next_at = 0.0
        self._has_news = False  # since the last review
        self._reported_rules: set[str] = set()

    def hear(self, event: ev.Event | RunEvent) -> None:
        if not isinstance(event, ev.Sampled):
            self._has_news = True

    def is_due(self, state: RunState, now: float) -> bool:
        idle = state.status == "paused" and not any(rank.busy for rank in state.ranks)
        if idle and not self._has_news:
            return now >= self._next_at + IDLE_INTERVAL
        return now >= self._next_at

    def review(self, state: RunState) -> Judged:
        self._has_news, began = False, time.thread_time()
        waits, verdict = self._judge.review(state)
        self._next_at = state.now + max(INTERVAL, REST * (time.thread_time() - began))
        for wait in waits:  # look again as soon as it could count as a deadlock
            stood = (state.ranks[rank].blocked_since or 0 for rank in wait.ranks)
            if (certain_at := max(stood) + CERTAIN_AFTER) > state.now:
                self._next_at = min(self._next_at, certain_at)
        return Judged(waits, verdict, self._judge.remarks)

    def new_bugs(self) -> list[str]:
        """A notice for each rule that has raised for the first time."""
        notices = []
        for rule, error in self._judge.errors.items():
            if rule not in self._reported_rules:
                self._reported_rules.add(rule)
                problem = f"nbdist's rule {rule} raised {error!r}"
                notices.append(f"{problem}, which is a bug in nbdist. {log_bug(problem, error)}")
        return notices
