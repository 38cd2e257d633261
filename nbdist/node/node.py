"""The node that starts, watches and ends ranks of its own."""

import contextlib
import os
import shutil
import signal
from pathlib import Path

import zmq

from nbdist.machine.lifetime import adopt_orphans
from nbdist.node.alone import Job, finish_alone
from nbdist.node.ending import Ending, stuck_ranks
from nbdist.node.fork_server import ForkServerClient
from nbdist.node.loop import NodeLoop
from nbdist.node.process import RankProcess
from nbdist.node.ranks import PortInUse, RankSupervisor, Store, end_descendants
from nbdist.node.sandbox import Sandbox
from nbdist.protocol import commands as cmd
from nbdist.protocol import events as ev
from nbdist.protocol.sandbox import TrainingBegan

ENDING_POLL_MS = 50
SEND_TIMEOUT_MS = 200  # once the kernel may be gone


class Node(NodeLoop[RankProcess]):
    def __init__(self, kernel: "zmq.Socket[bytes]", folder: Path) -> None:
        super().__init__(kernel, folder)
        self._can_adopt = adopt_orphans()
        self._source = ForkServerClient()
        self._supervisor: RankSupervisor | None = None
        self._sandbox: Sandbox | None = None
        self._ending: Ending | None = None
        self._ready_to_end = False
        self._spare_output: tuple[int, int] | None = None
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)

    def run_unattended(self, stdout: int, stderr: int) -> None:
        """From now on, the training outlives a failure of nbdist, with its output going there."""
        self.unattended, self._spare_output = True, (os.dup(stdout), os.dup(stderr))
        for fd in self._spare_output:
            os.set_inheritable(fd, True)

    def go_on_alone(self, job: Job | None = None) -> int:
        assert self._spare_output is not None
        os.dup2(self._spare_output[0], 1)
        grace = self._supervisor.order.grace if self._supervisor else cmd.GRACE
        return finish_alone(self._processes(), job, grace)

    def pass_signal_on(self, number: int) -> None:
        self._kernel.setsockopt(zmq.SNDTIMEO, SEND_TIMEOUT_MS)
        if self._ending is None:
            stuck = stuck_ranks(self._supervisor) if self._supervisor else ()
            self._prepare_to_end(cmd.PrepareToEnd(number, stuck))
        while not self._ready_to_end:
            try:
                if isinstance(self._turn(), cmd.Clear):  # the user will not wait
                    return
            except zmq.Again:
                self._reports = []
        with contextlib.suppress(zmq.Again):
            self._flush()

    def _prepare_to_end(self, order: cmd.PrepareToEnd) -> None:
        if self._supervisor is not None:
            self._ending = Ending(self._supervisor, self._tell, order)
        self._ready_to_end, self._poll_ms = False, ENDING_POLL_MS
        self._advance_ending()

    def _advance_ending(self) -> None:
        if self._ending is None or self._ending.advance():
            self._ready_to_end, self._poll_ms = True, -1
            self._emit(None, ev.ReadyToEnd())

    def _tell(self, notice: str) -> None:
        self._emit(None, ev.Notice(notice))

    def clean_up(self) -> None:
        end_descendants()
        self._close_sandbox()

    def _close_sandbox(self) -> None:
        if self._sandbox is not None:
            self._sandbox.close()
        self._sandbox = None

    def _processes(self) -> list[RankProcess]:
        if not self._supervisor:
            return []
        return list(self._supervisor.ranks.values())

    def _attend(self, ready: set[object]) -> None:
        if self._woken.fileno() in ready:
            self._reap()
        if self._ending is not None and not self._ready_to_end:
            self._advance_ending()

    def _obey(self, command: cmd.NodeCommand) -> None:
        supervisor = self._supervisor
        match command:
            case cmd.Start():
                self._begin(command.run)
                self._start(command)
            case cmd.PrepareToEnd():
                self._prepare_to_end(command)
            case cmd.Clear():
                self._emit(None, ev.Cleared(self._clear()))
            case cmd.Deliver() if supervisor and command.run == self._run:
                for rank in supervisor.ranks.keys() & command.ranks:
                    supervisor.ranks[rank].send(command.command)
            case cmd.DumpStacks() if supervisor:
                for rank, stacks in supervisor.dump_stacks(command.ranks).items():
                    self._emit(rank, ev.Answered(command.request, stacks))

    def _begin(self, run: int) -> None:
        self._clear()
        if self._supervisor is not None:
            shutil.rmtree(self._supervisor.folder, ignore_errors=True)
        self._supervisor, self._run = None, run
        self._join()

    def _start(self, order: cmd.Start, store: Store | None = None) -> None:
        if order.warm and not self._can_adopt:
            self._emit(None, ev.Notice("Started cold, because warm starts need Linux."))
        supervisor = self._supervisor = self._new_supervisor(order)
        supervisor.spare_output = self._spare_output
        source = self._source if order.warm and self._can_adopt else None
        try:
            supervisor.start(source, store, self._sandbox_for(order))
        except PortInUse as error:
            self._emit(None, ev.LaunchFailed("port-in-use", str(error)))
        except OSError as error:
            self._emit(None, ev.LaunchFailed("user-error", f"The ranks could not start: {error}."))
        self._follow_ranks()

    def _new_supervisor(self, order: cmd.Start) -> RankSupervisor:
        return RankSupervisor(order, self._folder / f"run{order.run}", self._emit)

    def _sandbox_for(self, order: cmd.Start) -> Sandbox | None:
        if order.sandbox is None:
            self._close_sandbox()
        elif self._sandbox is None:
            self._sandbox = Sandbox(self._folder)
        return self._sandbox

    def _follow_ranks(self) -> None:
        self._sampler.watch({p.rank: p.pid for p in self._processes() if not p.exited})

    def _spared(self) -> set[int | None]:
        """The children that outlive a run."""
        return {self._source.pid}

    def _clear(self) -> ev.Sampled | None:
        """Returns a reading from after the ranks have left their GPUs, if they were on any."""
        self._sampler.pids, self._ending, self._poll_ms = {}, None, -1
        for process in self._processes():
            process.exited = True
        ended = end_descendants(spare=self._spared)
        if self._supervisor is not None:
            self._supervisor.close()
        sample = self._sampler.wait_until_released(ended)
        while not self._samples.empty():
            self._samples.get()
        return sample

    def _from_rank(self, process: RankProcess, event: ev.Event) -> None:
        assert self._supervisor is not None
        process.activity.hear(event)
        if self._ending is not None and isinstance(event, ev.Answered):
            self._ending.hear(process.rank, event)
        if self._ending is not None and not isinstance(event, ev.Output | ev.SecretsSeen):
            return  # what becomes of the ranks now is our own doing, and no evidence
        if isinstance(event, TrainingBegan) and self._sandbox is not None:
            self._sandbox.note_training(event.time)
        if isinstance(event, ev.KeptOpen | TrainingBegan):
            return
        if isinstance(event, ev.RankStatus) and event.memory.reserved:
            self._sampler.memory[process.rank] = event.memory
        if isinstance(event, ev.LaunchFailed):
            self._emit(None, event)
            return
        if not isinstance(event, ev.Imported):
            self._emit(process.rank, event)
            return
        self._source.learn(event, from_warm_rank=process.warm)
        if event.idle and self._supervisor.order.prewarm and self._can_adopt:
            self._flush()
            self._source.prepare(self._supervisor.order.interpreter)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                self._child_exited(*ended)

    def _child_exited(self, pid: int, status: int) -> None:
        if pid == self._source.pid:
            self._source.pid = None
            self._source.discard()
        for process in self._processes():
            if process.pid == pid and not process.exited:
                self._report_exit(process, status)

    def _report_exit(self, process: RankProcess, status: int | None) -> None:
        assert self._supervisor is not None
        self._sampler.pids.pop(process.rank, None)
        for event in self._supervisor.exit_events(process, status):
            self._from_rank(process, event)
        self._sampler.memory.pop(process.rank, None)

    def _pass_on(self, sample: ev.Sampled) -> None:
        super()._pass_on(sample)
        if self._supervisor is not None:
            self._supervisor.oom_kills.sample()
            for process in self._processes():
                process.activity.count_writes(process.pid)
            self._answer_for_silent_ranks(self._supervisor.folder, sample)
