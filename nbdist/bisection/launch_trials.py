"""Trials of a command: each is a fresh warm launch through its first optimizer steps."""

import atexit
import shlex
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from nbdist.bisection.findings import SearchTarget
from nbdist.bisection.parameter import Range, SearchParameter
from nbdist.bisection.remedies import with_build
from nbdist.bisection.safety import beside_others, capped
from nbdist.bisection.strategy import Trial
from nbdist.cluster import ClusterCore
from nbdist.errors import NbdistError
from nbdist.launching import LaunchSpec
from nbdist.launching.sandbox import in_sandbox
from nbdist.protocol.trials import Usage

GLANCE = 0.2  # seconds between looks at whether the search was stopped

_OPENED = "This is a trial, so it saves and logs nothing; %dist_launch starts the real run."


class Relaunches:
    def __init__(
        self,
        spec: LaunchSpec,
        span: Range,
        steps: int,
        debug: Callable[[LaunchSpec], ClusterCore],
        make_room: Callable[[], None],
    ) -> None:
        """`debug` starts a launch as the one that the user steps through; `make_room` ends it."""
        if spec.program.kind == "idle":
            raise NbdistError("These ranks have no script; bisect a cell with %%dist_bisect.")
        options = replace(capped(spec).options, warm=spec.options.warm is not False)
        self._knob = parameter = SearchParameter(replace(spec, options=options), span.name)
        appended = None
        if parameter.appended:
            appended = shlex.join(parameter.as_arguments("N"))
        self.subject = SearchTarget(span, spec.title, steps, parameter.current, appended)
        self.tell: Callable[[Sequence[str]], None] = lambda notices: None
        self._debug, self._make_room = debug, make_room
        self._cluster: ClusterCore | None = None
        self._lent_for: LaunchSpec | None = None
        # An opened trial may outlive the search, and read its config from here.
        self._folder = Path(tempfile.mkdtemp(prefix="nbdist-trials-"))
        atexit.register(shutil.rmtree, self._folder, ignore_errors=True)

    def borrow(self, cluster: ClusterCore, own: LaunchSpec) -> None:
        """Run the trials on another launch's nodes, and leave them ready for that launch."""
        self._cluster, self._lent_for = cluster, own

    def make_room(self) -> None:
        if self._lent_for is None:  # else each trial takes the place of the nodes' last run
            self._make_room()

    def run(self, value: int, cancelled: threading.Event) -> Trial | None:
        spec, began = self._spec(value, self._folder), time.monotonic()
        if self._cluster is None:
            self._cluster = ClusterCore(spec)
        else:
            self._cluster.restart(spec=spec, wait=False)
        cluster = self._cluster
        try:
            while (notices := cluster.first_notices(GLANCE)) is None:
                if cancelled.is_set():
                    return None
            self.tell(notices)  # how the files are protected, before the script's first line
            if not _run_steps(cluster, self.subject.steps, cancelled):
                return None
            trial = _judge(cluster, value, time.monotonic() - began)
            trial = replace(trial, notices=tuple(cluster.state.notices))
            return with_build(trial, self.subject.range.low, cluster)
        finally:
            cluster.release()

    def close(self) -> None:
        if self._cluster is None:
            return
        if self._lent_for is None:
            self._cluster.stop()
        elif self._cluster.state.stopped and self._cluster.can_carry(self._lent_for):
            self._cluster.restart(spec=self._lent_for, wait=False)

    def open(self, trial: Trial, wait: bool) -> ClusterCore:
        with suppress(NbdistError):  # opening replaces the user's launch in any case
            self.make_room()
        spec = self._spec(trial.value, self._folder / "opened")
        cluster = self._debug(replace(spec, notices=(*spec.notices, _OPENED)))
        cluster.resume(until_step=self.subject.steps, wait=wait)
        return cluster

    def _spec(self, value: int, folder: Path) -> LaunchSpec:
        return beside_others(in_sandbox(self._knob.set(value, folder), folder))


def _run_steps(cluster: ClusterCore, steps: int, cancelled: threading.Event) -> bool:
    """False if it was cancelled."""
    while True:
        cluster.resume(until_step=steps, wait=False)
        while not cluster.wait(GLANCE):
            if cancelled.is_set():
                return False
        with cluster.lock:
            state = cluster.state
            early = any(rank.phase == "paused" and rank.step < steps for rank in state.ranks)
            if not early or state.status in ("failed", "hung", "stopped"):  # else a breakpoint
                return True


def _judge(cluster: ClusterCore, value: int, seconds: float) -> Trial:
    usage, verdict = _usage(cluster), cluster.why()
    if verdict.outcome in ("ok", "suspect"):
        steps = max(rank.step for rank in cluster.state.ranks)
        return Trial(value, "ok", usage, seconds=seconds, steps=steps)
    outcome = "oom" if verdict.cause == "device-oom" else verdict.outcome
    return Trial(value, outcome, usage, verdict.stage, verdict.ranks, seconds, verdict=verdict)


def _usage(cluster: ClusterCore) -> list[Usage]:
    """A rank that has died or hangs is known only by its last report."""
    with cluster.lock:
        ranks = cluster.state.ranks
        usage = {rank.rank: Usage(rank.memory.peak, rank.memory.limit) for rank in ranks}
        at_rest = [rank.rank for rank in ranks if rank.alive and not rank.busy]
    if at_rest and not cluster.state.stopped:
        with suppress(NbdistError):
            usage |= cluster.ask("trial_usage", Usage, at_rest)
    return list(usage.values())
