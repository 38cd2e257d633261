"""The node on the kernel's own machine, which can also run a job around its ranks."""

import os
import shutil
from pathlib import Path

from nbdist.node import alone
from nbdist.node.job.job import Job
from nbdist.node.node import Node
from nbdist.node.process import RankProcess
from nbdist.node.ranks import RankSupervisor, Store
from nbdist.protocol import commands as cmd
from nbdist.protocol import events as ev
from nbdist.protocol import jobs


class JobNode(Node):
    _job: Job | None = None

    def _obey(self, command: cmd.NodeCommand) -> None:
        job = self._job
        match command:
            case cmd.Start() if command.job_options is not None or not command.in_job:
                self._drop_job(command)
            case cmd.Clear():
                self._drop_job(command)
            case jobs.ReturnStatus() if job:
                job.return_status(command.status, command.text)
            case jobs.EndRanks():
                self._end_ranks()
            case cmd.Deliver() if job and command.run == self._run:
                job.hold(command)
                super()._obey(command)
            case _:
                super()._obey(command)

    def go_on_alone(self, job: alone.Job | None = None) -> int:
        return super().go_on_alone(self._job)

    def _drop_job(self, command: cmd.NodeCommand) -> None:
        """The command ends its processes, since they are no longer spared."""
        job, self._job = self._job, None
        if job is not None:
            job.stop_listening()
        super()._obey(command)
        if job is not None:
            job.close()
            shutil.rmtree(job.folder, ignore_errors=True)

    def _end_ranks(self) -> None:
        ended = [p.rank for p in self._processes() if p.activity.phase == "ended" and not p.exited]
        self._clear()
        for rank in ended:
            self._emit(rank, ev.Exited(0))

    def _spared(self) -> set[int | None]:
        if self._job is None:
            return super()._spared()
        return super()._spared() | self._job.pids()

    def _start(self, order: cmd.Start, store: Store | None = None) -> None:
        if order.job_options is not None:
            self._start_job(order)
        elif self._job is None:
            super()._start(order, store)
        elif order.adopt:
            self._supervisor = self._new_supervisor(order)
            self._supervisor.folder.mkdir()
            self._job.begin_run(self._supervisor)
        else:
            self._job.begin_run(None)
            super()._start(order, store)

    def _new_supervisor(self, order: cmd.Start) -> RankSupervisor:
        if self._job is None:
            return super()._new_supervisor(order)
        folder = self._job.folder / f"run{order.run}"  # which the job's sandbox leaves real
        return RankSupervisor(order, folder, self._emit, self._job.confinement)

    def _start_job(self, order: cmd.Start) -> None:
        folder = Path(self._folder, f"job{order.run}")
        try:
            folder.mkdir()
            os.chdir(order.interpreter.cwd)
            confinement = None
            if order.sandbox is not None and (sandbox := self._sandbox_for(order)):
                confinement = sandbox.prepare(order, order.sandbox, folder)
                self._tell(sandbox.notice(confinement.level))
            self._job = Job(order, folder, confinement, self._emit, self._follow_ranks)
        except OSError as error:
            self._emit(
                None, ev.LaunchFailed("user-error", f"The command could not start: {error}.")
            )
        self._follow_ranks()

    def _listeners(self) -> list[int]:
        if self._job is None:
            return []
        return self._job.descriptors()

    def _attend(self, ready: set[object]) -> None:
        if (job := self._job) is None:
            super()._attend(ready)
            return
        exited = job.attend(ready, self._processes())
        super()._attend(ready)
        for process in exited:
            if not process.exited:
                self._report_exit(process, None)
        if exited:
            job.check()

    def _child_exited(self, pid: int, status: int) -> None:
        super()._child_exited(pid, status)
        if self._job is not None:
            if pid == self._job.process.pid:
                self._job.command_exited(os.waitstatus_to_exitcode(status))
            self._job.check()

    def _from_rank(self, process: RankProcess, event: ev.Event) -> None:
        super()._from_rank(process, event)
        if self._job is not None:
            self._job.relay(process.rank, event)

    def _pass_on(self, sample: ev.Sampled) -> None:
        super()._pass_on(sample)
        if self._job is not None:
            self._job.check()
