"""A search in progress: it runs trials on a thread of its own, and can be steered meanwhile."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol

from nbdist.bisection.effect import has_no_effect
from nbdist.bisection.findings import SearchTarget, findings
from nbdist.bisection.headroom import with_headroom
from nbdist.bisection.strategy import next_value
from nbdist.bisection.trial import Trial, bracket
from nbdist.cluster import ClusterCore
from nbdist.common.log import log_bug
from nbdist.errors import NbdistError
from nbdist.protocol.verdict import Verdict

Status = Literal["searching", "paused", "stopped", "failed", "done"]


class Trials(Protocol):
    """A way to try values: by relaunching a command, or by rerunning a cell."""

    tell: Callable[[Sequence[str]], None]  # the search sets it, for notices that cannot wait

    @property
    def subject(self) -> SearchTarget: ...

    def make_room(self) -> None:
        """Before trials start, or start again. Raises if they cannot."""

    def run(self, value: int, cancelled: threading.Event) -> Trial | None:
        """None if it was cancelled before it could tell."""

    def reconsider(self, trials: Sequence[Trial], cancelled: threading.Event) -> bool:
        """After each trial. True if the value goes elsewhere from now on, which voids them all."""

    def close(self) -> None:
        """Give back what the trials hold. There may be more of them later."""

    def open(self, trial: Trial, wait: bool) -> ClusterCore: ...


class BisectionCore:
    """What nbdist itself works with. Users get a `Bisection`, which describes the shared calls."""

    def __init__(self, trials: Trials) -> None:
        self.trials: tuple[Trial, ...] = ()
        self.trying: int | None = None
        self.error: Exception | None = None  # what kept a trial from being made
        self.interrupted = False  # the last wait was ended by the kernel's interrupt
        self._runner = trials
        self._told: dict[str, None] = dict.fromkeys(self.subject.notes)
        trials.tell = self._tell
        self._lock = threading.RLock()
        self._requested: deque[int] = deque()
        self._mode: Literal["searching", "paused", "stopped"] = "paused"
        self._cancelled = threading.Event()
        self._idle = threading.Event()
        self._idle.set()
        self._watchers: list[Callable[[], None]] = []

    @property
    def subject(self) -> SearchTarget:
        return self._runner.subject

    @property
    def fits(self) -> int | None:
        return bracket(self._evidence)[0]

    @property
    def fails(self) -> int | None:
        return bracket(self._evidence)[1]

    @property
    def recommended(self) -> int | None:
        return with_headroom(self.subject.range.low, self._evidence)

    @property
    def _no_effect(self) -> bool:
        return has_no_effect(self.subject.range.low, self.subject.range.high, self.trials)

    @property
    def _evidence(self) -> tuple[Trial, ...]:
        """Trials that ignored their value say nothing about it."""
        if self._no_effect:
            return ()
        return self.trials

    @property
    def verdict(self) -> Verdict | None:
        broke = self.trials and self.trials[-1].outcome not in ("ok", "oom")
        if not broke:
            return None
        return self.trials[-1].verdict

    @property
    def status(self) -> Status:
        if self._idle.is_set() and (self.error or self.verdict or self._no_effect):
            return "failed"
        if self._idle.is_set():
            if self._proposal() is None:
                return "done"
            return self._mode
        if self._mode == "paused" and self.trying is None:
            return "paused"
        return "searching"

    @property
    def notices(self) -> list[str]:
        """What stays unprotected, and what the trials' launches had to say, each once."""
        later = [notice for trial in self.trials for notice in trial.notices]
        return list(dict.fromkeys([*self._told, *later]))

    @property
    def pausing(self) -> bool:
        return self._mode == "paused" and self.status == "searching"

    def pause(self) -> None:
        with self._lock:
            if self._mode == "searching":
                self._mode = "paused"
        self._announce()

    def resume(self) -> None:
        self._make_room()
        with self._lock:
            self._mode = "searching"
            self._start()

    def stop(self) -> None:
        with self._lock:
            self._mode = "stopped"
            self._requested.clear()
            self._cancelled.set()
        self._idle.wait()
        self._runner.close()
        self._announce()

    def try_value(self, value: int) -> None:
        span = self.subject.range
        if not isinstance(value, int) or not span.low <= value <= span.high:
            raise NbdistError(f"Try a whole number from {span.low} to {span.high}, not {value!r}.")
        self._make_room()
        with self._lock:
            self._requested.append(value)
            self._start()

    def wait(self) -> None:
        self.interrupted = False
        try:
            self._idle.wait()
        except KeyboardInterrupt:
            self.interrupted = True
            self.stop()
        if self.error is not None:
            raise self.error

    def open(self, value: int | None = None, wait: bool = True) -> ClusterCore:
        broken = {trial.value: trial for trial in self.trials if trial.outcome != "ok"}
        if not broken:
            raise NbdistError("No trial has failed, so there is none to open.")
        if value is None:
            chosen = self.fails or min(broken)
        else:
            chosen = value
        if chosen not in broken:
            raise NbdistError(f"No trial of {value!r} failed; open one of {sorted(broken)}.")
        self.stop()
        return self._runner.open(broken[chosen], wait)

    def to_dict(self) -> dict[str, Any]:
        keys = ("value", "outcome", "peak_bytes", "stage")
        return {
            "schema": 1,
            "name": self.subject.range.name,
            "fits": self.fits,
            "fails": self.fails,
            "trials": [{key: getattr(trial, key) for key in keys} for trial in self.trials],
            "status": self.status,
            "recommended": self.recommended,
            "findings": self.findings(),
            "verdict": self.verdict and self.verdict.to_dict(),
        }

    def findings(self) -> list[str]:
        return findings(self.subject, self.trials)

    def watch(self, on_change: Callable[[], None]) -> None:
        """Have this called after every change, usually from the search's thread."""
        self._watchers.append(on_change)

    def _tell(self, notices: Sequence[str]) -> None:
        self._told = self._told | dict.fromkeys(notices)
        self._announce()

    def _make_room(self) -> None:
        if self._idle.is_set():
            self._runner.make_room()

    def _proposal(self) -> int | None:
        return next_value(self.subject.range.low, self.subject.range.high, self.trials)

    def _start(self) -> None:
        self._cancelled.clear()
        if self._idle.is_set():
            self.error = None
            self._idle.clear()
            threading.Thread(target=self._work, name="nbdist bisection", daemon=True).start()

    def _work(self) -> None:
        try:
            while (value := self._take_next()) is not None:
                self._try(value)
        except Exception as error:  # for `wait` and the views: this thread has nobody to tell
            self.error = error
            if not isinstance(error, NbdistError):
                log_bug("The search failed", error)
        try:
            if self._mode != "paused" or self.error:  # a pause keeps its trials warm
                self._runner.close()
        finally:
            self._finish()

    def _take_next(self) -> int | None:
        with self._lock:
            if self._requested:
                return self._requested.popleft()
            if self._mode == "searching":
                return self._proposal()
            return None

    def _try(self, value: int) -> None:
        self.trying = value
        self._announce()
        trial = self._runner.run(value, self._cancelled)
        self.trials += (trial,) if trial else ()
        void = trial is not None and self._runner.reconsider(self.trials, self._cancelled)
        with self._lock:
            self.trying = None
            if void:
                self.trials = ()
            if trial and self.verdict is not None:
                self._mode = "stopped"
                self._requested.clear()
        self._announce()

    def _finish(self) -> None:
        with self._lock:
            self.trying = None
            due = self._requested or (self._mode == "searching" and self._proposal() is not None)
            if due and self.error is None:  # asked for while the trials' ranks were being ended
                threading.Thread(target=self._work, name="nbdist bisection", daemon=True).start()
                return
            self._idle.set()
        self._announce()

    def _announce(self) -> None:
        for watcher in self._watchers:
            watcher()
