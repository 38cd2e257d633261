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
from typing import TypeVar

from nbdist.bisection.effect import has_no_effect
from nbdist.bisection.findings import SearchTarget
from nbdist.bisection.job_trials import launch_within, trial_of
from nbdist.bisection.parameter import Range, SearchParameter
from nbdist.bisection.safety import beside_others, capped
from nbdist.bisection.trial import Trial
from nbdist.cluster import ClusterCore, LiveCore
from nbdist.diagnose.live.failures.case import Case
from nbdist.diagnose.live.failures.oom import facts_on
from nbdist.errors import NbdistError
from nbdist.launching import LaunchSpec
from nbdist.launching.jobs import whole_job
from nbdist.launching.sandbox import in_sandbox
from nbdist.protocol.trials import FilesRead, Usage
from nbdist.protocol.zero import SkippedStep

Answer = TypeVar("Answer")

POLL_INTERVAL = 0.2  # seconds between looks at whether the search was stopped

_IN_A_STEP = ("first_forward", "first_backward", "optimizer_step", "training")
_OPENED = "This is a trial, so it saves and logs nothing; %dist_launch starts the real run."


class Relaunches:
    def __init__(
        self,
        spec: LaunchSpec,
        span: Range,
        steps: int,
        debug: Callable[[LaunchSpec], ClusterCore],
        make_room: Callable[[ClusterCore | None, bool], None],
    ) -> None:
        """`debug` starts a launch as the one that the user steps through.

        `make_room(spare, replacing)` raises if the user's latest launch is in the way, unless that
        is `spare`. `replacing` says that the trial would take its place.
        """
        if spec.program.kind == "idle":
            raise NbdistError("These ranks have no script; bisect a cell with %%dist_bisect.")
        of_variable = span.name.startswith("env:")
        if spec.call is not None and not of_variable:
            raise NbdistError(
                f"A function has no options: let it read a variable and search env:{span.name}, or "
                "bisect a cell with %%dist_bisect."
            )
        # An opened trial may outlive the search, and read its config from here.
        self._folder = Path(tempfile.mkdtemp(prefix="nbdist-trials-"))
        atexit.register(shutil.rmtree, self._folder, ignore_errors=True)
        self._job = None  # if each trial has to run all of it, to get to its launcher
        if spec.is_job and not spec.nproc:
            self._job, spec = spec, launch_within(spec, self._folder)
        elif spec.job is not None and of_variable:  # the job may put it into the launcher's line
            self._job = whole_job(spec)
        options = replace(capped(spec).options, warm=spec.options.warm is not False)
        self._spec = replace(spec, options=options)
        self._parameter = SearchParameter(self._spec, span.name)
        self._subject = SearchTarget(span, spec.title, steps)
        self._files = FilesRead()  # those that the last trial read
        self.tell: Callable[[Sequence[str]], None] = lambda notices: None
        self._debug, self._make_room = debug, make_room
        self._cluster: ClusterCore | None = None
        self._lent_for: LaunchSpec | None = None
        self._handed_back: int | None = None  # the borrowed cluster's `pause_id` at that moment

    @property
    def subject(self) -> SearchTarget:
        appended = None
        if self._parameter.appended:
            appended = shlex.join(self._parameter.as_arguments("N"))
        return replace(self._subject, current=self._parameter.current, appended=appended)

    def borrow(self, cluster: ClusterCore, own: LaunchSpec) -> None:
        """Run the trials on another launch's nodes, and leave them ready for that launch."""
        self._cluster, self._lent_for, self._handed_back = cluster, own, cluster.pause_id

    def make_room(self) -> None:
        self._make_room(self._untouched(), self._lent_for is not None)

    def run(self, value: int, cancelled: threading.Event) -> Trial | None:
        return self._run(self._parameter.set(value, self._folder), value, cancelled)

    def reconsider(self, trials: Sequence[Trial], cancelled: threading.Event) -> bool:
        """If the value does not reach the script, look for it in the files that it reads."""
        span, parameter = self._subject.range, self._parameter
        if has_no_effect(span.low, span.high, trials):
            problem, broke = "had no effect", False
        elif self._runs_only_unchanged(trials, cancelled):
            problem, broke = "cannot be passed on the command line", True
        else:
            return False
        if configs := parameter.look_in(self._files, instead=broke):
            self.tell([f"The trials set {span.name} in a copy of {_listed(configs)}."])
            return True
        if files := parameter.out_of_reach(self._files):
            raise NbdistError(
                f"{span.name} {problem}. It may be set in {_listed(files)}, where nbdist cannot "
                "edit it. Make the script take it from an option, or from a variable and search "
                "env:NAME."
            )
        return False

    def close(self) -> None:
        if self._cluster is None:
            return
        if self._lent_for is None:
            self._cluster.stop()
        elif self._cluster.state.stopped and self._cluster.can_carry(self._lent_for):
            self._cluster.restart(spec=self._lent_for, wait=False)
            self._handed_back = self._cluster.pause_id

    def open(self, trial: Trial, wait: bool) -> ClusterCore:
        self._make_room(self._untouched(), True)
        folder = self._folder / "opened"
        spec = self._as_trial(self._parameter.set(trial.value, folder), folder)
        cluster = self._debug(replace(spec, notices=(*spec.notices, _OPENED)))
        cluster.resume(until_step=self._subject.steps, wait=wait)
        return cluster

    def _as_trial(self, spec: LaunchSpec, folder: Path) -> LaunchSpec:
        if self._job is None or spec.is_job:
            return beside_others(in_sandbox(spec, folder))
        return trial_of(self._job, self._spec, spec, folder)

    def _untouched(self) -> ClusterCore | None:
        """The borrowed cluster, if the user has done nothing with it since."""
        if self._cluster is not None and self._cluster.pause_id == self._handed_back:
            return self._cluster
        return None

    def _runs_only_unchanged(self, trials: Sequence[Trial], cancelled: threading.Event) -> bool:
        """Whether the very first trial broke during set-up, and the user's own command does not."""
        first = trials[0]
        early = len(trials) == 1 and first.outcome == "failed" and first.stage not in _IN_A_STEP
        if not early or not self._parameter.may_break_the_script:
            return False
        unchanged = self._run(self._parameter.unset(), first.value, cancelled)
        return unchanged is not None and unchanged.outcome in ("ok", "oom")

    def _run(self, spec: LaunchSpec, value: int, cancelled: threading.Event) -> Trial | None:
        spec, began = self._as_trial(spec, self._folder), time.monotonic()
        if self._cluster is None:
            self._cluster = LiveCore(spec)
        else:
            self._cluster.restart(spec=spec, wait=False)
        cluster = self._cluster
        try:
            while (notices := cluster.first_notices(POLL_INTERVAL)) is None:
                if cancelled.is_set():
                    return None
            self.tell(notices)  # how the files are protected, before the script's first line
            if not _run_steps(cluster, self._subject.steps, cancelled):
                return None
            trial = _judge(cluster, value, time.monotonic() - began)
            self._files = _files_read(cluster, self._folder.resolve())
            return replace(trial, notices=tuple(cluster.state.notices))
        finally:
            cluster.release()


def _run_steps(cluster: ClusterCore, steps: int, cancelled: threading.Event) -> bool:
    """False if it was cancelled. A skipped step makes no optimizer state, so it does not count."""
    last = steps
    while True:
        cluster.resume(until_step=last, wait=False)
        while not cluster.wait(POLL_INTERVAL):
            if cancelled.is_set():
                return False
        with cluster.lock:
            state = cluster.state
            last = steps + max((len(rank.noted(SkippedStep)) for rank in state.ranks), default=0)
            early = any(rank.phase == "paused" and rank.step < last for rank in state.ranks)
            if not early or state.status in ("failed", "hung", "stopped"):  # else a breakpoint
                return True


def _judge(cluster: ClusterCore, value: int, seconds: float) -> Trial:
    usage, verdict = _usage(cluster), cluster.why()
    if verdict.outcome in ("ok", "suspect"):
        steps = cluster.state.furthest_step
        return Trial(value, "ok", usage, seconds=seconds, steps=steps)
    outcome = "oom" if verdict.cause == "device-oom" else verdict.outcome
    trial = Trial(value, outcome, usage, verdict.stage, verdict.ranks, seconds, verdict=verdict)
    if outcome != "oom" or not verdict.ranks:
        return trial
    with cluster.lock:
        rank = cluster.state.ranks[min(verdict.ranks)]
        if rank.failure is None:
            return trial
        case = Case(cluster.state, rank, rank.failure.error, rank.position)
        return replace(trial, oom=facts_on(case, usage[rank.rank].limit))


def _usage(cluster: ClusterCore) -> list[Usage]:
    """A rank that has died or hangs is known only by its last report."""
    with cluster.lock:
        ranks = cluster.state.ranks
        usage = {rank.rank: Usage(rank.memory.peak, rank.memory.limit) for rank in ranks}
    usage |= _ask_those_at_rest(cluster, "trial_usage", Usage)
    return list(usage.values())


def _files_read(cluster: ClusterCore, ours: Path) -> FilesRead:
    answers = _ask_those_at_rest(cluster, "trial_files", FilesRead).values()
    opened = dict.fromkeys(file for answer in answers for file in answer.opened)
    imported = dict.fromkeys(file for answer in answers for file in answer.imported)
    return FilesRead(tuple(f for f in opened if not Path(f).is_relative_to(ours)), tuple(imported))


def _ask_those_at_rest(
    cluster: ClusterCore, question: str, kind: type[Answer]
) -> dict[int, Answer]:
    with cluster.lock:
        at_rest = [rank.rank for rank in cluster.state.ranks if rank.alive and not rank.busy]
    if at_rest and not cluster.state.stopped:
        with suppress(NbdistError):
            return cluster.ask(question, kind, at_rest)
    return {}


def _listed(files: Sequence[Path]) -> str:
    return ", ".join(map(str, files[:5]))
