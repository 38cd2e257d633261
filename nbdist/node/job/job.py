"""A running job: its command, the launchers that wait in it, and the ranks that it has started."""

import contextlib
import os
import signal
import socket
from collections import defaultdict, deque
from collections.abc import Callable
from pathlib import Path

import msgspec
import psutil

from nbdist.node.job import processes
from nbdist.node.job.relay import Caller
from nbdist.node.process import RankProcess
from nbdist.node.ranks import Emit, RankSupervisor, as_file
from nbdist.protocol import events as ev
from nbdist.protocol import framing
from nbdist.protocol.commands import Deliver, Start
from nbdist.protocol.jobs import SOCKET_FILE, JobEnded, LauncherReached, RankAppeared
from nbdist.protocol.sandbox import Confinement

CALL_DEADLINE = 5.0


class Job:
    def __init__(
        self,
        order: Start,
        folder: Path,
        confinement: Confinement | None,
        emit: Emit,
        on_adoption: Callable[[], None],
    ) -> None:
        self.folder, self.confinement = folder, confinement
        self._emit, self._on_adoption = emit, on_adoption
        self._hook = processes.write_hook(folder, order.job_options or b"")
        self._listener = socket.create_server(str(folder / SOCKET_FILE), family=socket.AF_UNIX)
        self._launchers: deque[tuple[Caller, LauncherReached]] = deque()  # they take turns
        self._appeared: list[tuple[Caller, RankAppeared]] = []  # not adopted yet
        self._adopting: RankSupervisor | None = None
        self._asked_for_run = False
        self._adopted: dict[int, Caller] = {}
        self._exits: dict[int, RankProcess] = {}  # by a descriptor that says when it has exited
        self._held: dict[int, list[object]] = defaultdict(list)  # commands for ranks yet to come
        self._in_cell: dict[int, int] = {}  # by rank, the request
        self._starters: list[psutil.Process] = []  # of the latest ranks, which may start more
        self._had_ranks = self._ended = False
        self._told: set[str] = set()
        self._code: int | None = None
        program = as_file(order.plans[0].program, folder)
        self.process = RankProcess(
            -1,
            folder / "job.log",
            lambda fds: processes.start_command(order, program, self._hook, confinement, fds[1:]),
        )

    def pids(self) -> set[int]:
        """The node's children that are the job's."""
        own = processes.orphans_of(self._hook)
        if not self.process.exited:
            own.add(self.process.pid)
        return own

    def descriptors(self) -> list[int]:
        waiting = [caller.connection.fileno() for caller, _ in self._launchers]
        return [self._listener.fileno(), *waiting[:1], *self._exits, *self.process.readable()]

    def attend(self, ready: set[object], ranks: list[RankProcess]) -> list[RankProcess]:
        """Returns the adopted ranks that have exited."""
        if not ready.isdisjoint(self.process.readable()):
            self._pass_output_on()
        if self._launchers and self._launchers[0][0].connection.fileno() in ready:
            # The job has ended its launcher, as `timeout` does, which would end the ranks.
            for process in ranks:
                if not process.exited:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(process.pid, signal.SIGTERM)
            self.return_status(None)
        exited = []
        for fd in self._exits.keys() & ready:
            exited.append(self._exits.pop(fd))
            os.close(fd)
        if self._listener.fileno() in ready:
            self._accept()
        return exited

    def _accept(self) -> None:
        connection, _ = self._listener.accept()
        connection.settimeout(CALL_DEADLINE)
        try:
            _, (stdout, stderr), _, _ = socket.recv_fds(connection, 1, 2)
            event = framing.decode(framing.receive(connection), ev.Event)
        except (OSError, EOFError, ValueError, msgspec.DecodeError):  # it was killed as it called
            connection.close()
            return
        caller = Caller(connection, stdout, stderr)
        if isinstance(event, LauncherReached):
            self._had_ranks, self._starters = True, processes.starters_of(caller.pid)
            self._launchers.append((caller, event))
            if len(self._launchers) == 1:
                self._emit(None, event)
        elif isinstance(event, RankAppeared):
            self._had_ranks, self._starters = True, processes.starters_of(caller.pid)
            self._appeared.append((caller, event))
            self.adopt_waiting()
        else:
            self._emit(None, event)
            caller.close()

    # A launcher's ranks, which the node has started

    def return_status(self, status: int | None, text: str = "") -> None:
        if self._launchers:
            self._launchers.popleft()[0].close(status, text)
        if self._launchers:
            self._emit(None, self._launchers[0][1])
        self.adopt_waiting()

    def relay(self, rank: int, event: ev.Event) -> None:
        """What a cell prints is not the script's."""
        caller = self._adopted.get(rank)
        if caller is None and self._launchers:
            caller = self._launchers[0][0]
        if isinstance(event, ev.CellBegan):
            self._in_cell[rank] = event.request
        elif isinstance(event, ev.Answered) and self._in_cell.get(rank) == event.request:
            del self._in_cell[rank]
        elif isinstance(event, ev.Output) and caller and rank not in self._in_cell:
            caller.write(rank, event)
        elif isinstance(event, ev.Exited) and rank in self._adopted:
            self._adopted.pop(rank).close()
            self.adopt_waiting()

    # The ranks that the job has started itself

    def begin_run(self, adopting: RankSupervisor | None) -> None:
        self._adopting, self._asked_for_run = adopting, False
        self._let_adopted_go()
        self._held.clear()
        self._in_cell.clear()
        self.adopt_waiting()

    def _let_adopted_go(self) -> None:
        while self._adopted:
            self._adopted.popitem()[1].close()
        while self._exits:
            os.close(self._exits.popitem()[0])

    def adopt_waiting(self) -> None:
        """Those that do not fit this run wait for the next, unless its ranks may need them."""
        run = self._adopting
        for caller, appeared in list(self._appeared):
            fits = run is not None and len(run.order.plans) == appeared.world_size
            if run is not None and fits and appeared.rank not in run.ranks:
                self._adopt(run, appeared.rank, caller)
            elif self._launchers or any(p.activity.phase != "ended" for p in self._exits.values()):
                caller.close()
                self._tell(f"Process {caller.pid} joins another group, and is not watched.")
            else:
                continue
            self._appeared.remove((caller, appeared))
        idle = not (self._adopted or self._launchers or self._asked_for_run)
        if self._appeared and idle:
            self._asked_for_run = True
            self._emit(None, self._appeared[0][1])

    def _adopt(self, run: RankSupervisor, rank: int, caller: Caller) -> None:
        def hand_over(fds: list[int]) -> int:
            socket.send_fds(caller.connection, [b"."], fds)
            return caller.pid

        try:
            exits = processes.exit_descriptor(caller.pid)
            process = run.adopt(rank, hand_over)
        except (OSError, psutil.Error):  # it has been killed meanwhile
            caller.close()
            return
        self._adopted[rank], self._exits[exits] = caller, process
        for command in self._held.pop(rank, ()):
            process.send(command)
        self._on_adoption()

    def hold(self, delivery: Deliver) -> None:
        if self._adopting is not None:
            for rank in set(delivery.ranks) - self._adopting.ranks.keys():
                self._held[rank].append(delivery.command)

    # The end

    def command_exited(self, code: int) -> None:
        self.process.exited, self._code = True, code

    def check(self) -> None:
        """Call when a process has exited, and now and then."""
        if self._ended:
            return
        if not self._had_ranks and (
            python := processes.python_of_unhooked_rank(self._hook, self.pids())
        ):
            self._tell(
                f"The ranks of {python} are not watched, because the command replaces PYTHONPATH "
                f"and nbdist is not installed there. Run `{python} -m pip install nbdist`."
            )
        if self._code is None or self._launchers or self._adopted or self._appeared:
            return
        if any(starter.is_running() for starter in self._starters):
            return
        if self._code == 0 and not self._had_ranks and processes.may_have_orphans(self._hook):
            if self.pids():
                self._tell("The command has exited, and may yet start ranks in the background.")
            return
        self._ended = True
        self._pass_output_on()
        self._emit(None, JobEnded(self._code))

    def _pass_output_on(self) -> None:
        for event in self.process.read():
            self._emit(None, event)

    def _tell(self, notice: str) -> None:
        if notice not in self._told:
            self._told.add(notice)
            self._emit(None, ev.Notice(notice))

    def stop_taking_over(self) -> None:
        """Later launchers run by themselves, and ranks that wait to be adopted go on."""
        (self.folder / SOCKET_FILE).unlink()
        while self._appeared:
            self._appeared.pop()[0].close()

    def stop_listening(self) -> None:
        """From this, ranks that are not the node's descendants know that they have to exit."""
        self._listener.close()

    def close(self) -> None:
        """Its processes have been killed."""
        for caller, _ in (*self._launchers, *self._appeared):
            caller.close()
        self._let_adopted_go()
        self.process.close()
