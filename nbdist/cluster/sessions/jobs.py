"""Runs on this machine. A job has one run for each group of ranks that it starts."""

import contextlib
import signal
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import msgspec
import psutil

from nbdist.cluster.sessions.local import Session
from nbdist.cluster.transport.hub import Arrival
from nbdist.errors import NbdistError
from nbdist.launching import LaunchSpec
from nbdist.launching.environment import plan_adopted_ranks
from nbdist.launching.jobs import as_job, changed_file, job_environment, job_files, whole_job
from nbdist.launching.spec import decode_spec
from nbdist.protocol import commands as cmd
from nbdist.protocol import events as ev
from nbdist.protocol import framing, jobs
from nbdist.protocol import run_events as run
from nbdist.protocol.program import RankPlan
from nbdist.protocol.verdict import Verdict
from nbdist.state import JobState

# Finished ranks stay for cells, unless the job goes on for this long and may need their GPUs.
KEPT_WHILE_JOB_RUNS = 1.5

_OF_A_JOB = (ev.Output, jobs.JobEnded, jobs.LauncherReached, jobs.RankAppeared)


class JobSession(Session):
    _launcher_waits = False
    _returned_at: float | None = None  # when the launcher got its exit status, if the ranks live
    _earlier: tuple[Verdict, ...] = ()  # what was wrong with the job's earlier runs

    def start(self, spec: LaunchSpec, *, warm: bool, notices: Iterable[str] = ()) -> None:
        with self.lock:
            if spec.job is not None:
                if (changed := changed_file(spec.job_files)) is None:
                    self._start_ranks_again(spec, warm, notices)
                    return
                notices = [*notices, f"{Path(changed).name} has changed, so it runs again."]
                spec = whole_job(spec)
            self._launcher_waits, self._earlier = False, ()
            if not spec.is_job:
                self._begin(spec, None, warm, notices)
                return
            self._warm, self._job_files, self._job_began = warm, job_files(spec), self._run + 1
            self._begin(as_job(spec), JobState(spec.title, spec.command), warm, notices)

    def _start_ranks_again(self, spec: LaunchSpec, warm: bool, notices: Iterable[str]) -> None:
        """A job that still waits for its launcher gets the output and the status of these."""
        running = self._run > 0 and not self.state.stopped and self.spec.job is spec.job
        if running and self._launcher_waits:
            self._begin(spec, self.state.job, warm, notices)
        else:
            self._launcher_waits, self._earlier = False, ()
            self._begin(spec, None, warm, notices)

    def _begin(
        self, spec: LaunchSpec, job: JobState | None, warm: bool, notices: Iterable[str]
    ) -> None:
        self._job, self._returned_at = job, None
        super().start(spec, warm=warm, notices=notices)

    def _launch(self, spec: LaunchSpec, warm: bool) -> None:
        if (job := self._job) is not None:
            self.record(run.InJob(job.title, job.command, job.output.text()))
        if not spec.is_job:
            super()._launch(spec, warm)
            return
        interpreter = cmd.Interpreter(
            spec.python, spec.python_flags, spec.cwd, job_environment(spec)
        )
        order = cmd.Start(
            self._run, interpreter, (), None, False, False, spec.sandbox, spec.grace, in_job=True
        )
        if spec.nproc:
            self._send(
                0, msgspec.structs.replace(order, plans=plan_adopted_ranks(spec), adopt=True)
            )
            return
        command = (RankPlan(0, 1, spec.device, spec.program, {}),)
        options = framing.encode(spec.options)
        self._send(0, msgspec.structs.replace(order, plans=command, job_options=options))

    def _take(self, arrival: Arrival) -> None:
        """What a job does is news for the current run, also if the node has yet to hear of that."""
        of_job = arrival.rank is None and isinstance(arrival.event, _OF_A_JOB)
        if of_job and self._job is not None and arrival.run >= self._job_began:
            arrival = arrival._replace(run=self._run)
        super()._take(arrival)

    def _apply(self, node: int, rank: int | None, event: ev.Event) -> None:
        if isinstance(event, jobs.LauncherReached):
            self._take_over(event)
        elif isinstance(event, jobs.RankAppeared):
            job = self.spec.job or self.spec
            self._next_run(replace(job, nproc=event.world_size, device=event.device, notices=()))
            if job.options.nproc not in (None, event.world_size):
                self.tell(
                    f"-n is not honoured: {job.title} starts {event.world_size} ranks itself."
                )
        elif isinstance(event, jobs.StartsOwnRanks):
            self._start_as_job()
        else:
            super()._apply(node, rank, event)

    def _take_over(self, reached: jobs.LauncherReached) -> None:
        self._launcher_waits, job = True, self.spec.job or self.spec
        if reached.launch is None:
            self.record(run.LaunchRefused(reached.refusal))
            return
        spec = decode_spec(reached.launch)
        own = {str(Path(spec.cwd, word)) for word in (spec.program.target, *spec.program.args)}
        files = {path: stamp for path, stamp in self._job_files.items() if path not in own}
        try:
            if job.at_launcher is not None:
                spec = job.at_launcher(spec)
        except NbdistError as error:
            self.record(ev.LaunchFailed("user-error", str(error)))
            return
        self._next_run(replace(spec, job=job, job_files=spec.job_files | files))

    def _next_run(self, spec: LaunchSpec) -> None:
        goal, state, notices = self._goal, self.state, list(self.state.notices)
        if state.ranks or state.verdict:
            super()._review()
            before = "finished"
            if any(rank.phase != "finished" for rank in state.ranks):
                before = "goes on, and is no longer watched"
            if state.verdict is not None:
                self._earlier += (state.verdict,)
                before = f"ended as follows: {state.verdict.summary}"
            notices = [f"The run before this one, of {state.title}, {before.removesuffix('.')}."]
        self._begin(spec, state.job, self._warm, notices)
        if goal is not None:
            self.move(range(spec.nproc), goal)

    def _start_as_job(self) -> None:
        goal = self._goal
        notice = f"{self.spec.title} spawns its own ranks, so it was started again, as one process."
        self.start(as_job(self.spec), warm=False, notices=[notice])
        self._goal = goal

    def _review(self) -> None:
        super()._review()
        state = self.state
        if state.job is None or state.stopped or not state.ranks or self._ending is not None:
            return
        if self._launcher_waits and all(rank.phase == "finished" for rank in state.ranks):
            self._return_status(0)
        going_on = self._returned_at is not None and state.job.code is None
        if going_on and self.now() > (self._returned_at or 0) + KEPT_WHILE_JOB_RUNS:
            self._returned_at = None
            self._send(0, jobs.EndRanks())

    def _return_status(self, status: int, text: str = "") -> None:
        self._launcher_waits, self._returned_at = False, self.now()
        self._send(0, jobs.ReturnStatus(status, text))

    def fail_launcher(self, text: str) -> bool:
        with self.lock:
            if not self._launcher_waits or self.state.stopped:
                return False
            self.prepare_to_end(signal.SIGTERM)
            number, self._ending = self._run, None
            self._send(0, jobs.EndRanks())
            self._return_status(1, text)
            self.wait(lambda: number != self._run or not self.state.job_goes_on)
            return number != self._run

    def _end_orphans(self) -> None:
        """The job's processes are known by their hook, which is in the hub's private folder."""
        super()._end_orphans()
        if not self._engine.killed:
            return
        for process in psutil.process_iter(["environ"]):
            hook = (process.info["environ"] or {}).get(jobs.HOOK_VARIABLE, "")
            if self._hub.folder in Path(hook).parents:
                with contextlib.suppress(psutil.Error):
                    process.kill()

    def _standing(self, verdict: Verdict | None) -> Verdict | None:
        if verdict is not None:
            return msgspec.structs.replace(verdict, also=[*verdict.also, *self._earlier])
        if self._earlier and not self.state.job_goes_on:
            first, *others = self._earlier
            return msgspec.structs.replace(first, also=[*first.also, *others])
        return None
