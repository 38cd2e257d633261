"""The ranks of one run on this machine: how they start, and how they end."""

import contextlib
import errno
import functools
import os
import socket
import time
from collections.abc import Callable, Iterator, Set
from pathlib import Path

import msgspec
import psutil

from nbdist.machine.network import port_holder
from nbdist.machine.oom import RecentOomKills
from nbdist.node import postmortem
from nbdist.node.fork_server import CannotFork, ForkServerClient
from nbdist.node.process import RankProcess
from nbdist.node.sandbox import Sandbox
from nbdist.node.spawning import spawn
from nbdist.protocol import events as ev
from nbdist.protocol.commands import Assignment, Start
from nbdist.protocol.program import FUNCTION_FILE, Program, RankPlan
from nbdist.protocol.records import Stack
from nbdist.protocol.sandbox import Confinement

KILL_DEADLINE = 10.0

Emit = Callable[[int | None, ev.Event], None]
Store = contextlib.AbstractContextManager[socket.socket | None]  # None: another node has it


class RankSupervisor:
    def __init__(
        self, order: Start, folder: Path, emit: Emit, confinement: Confinement | None = None
    ) -> None:
        """`confinement` is that of the job which the ranks are part of."""
        self.order, self.folder, self._emit = order, folder, emit
        self.ranks: dict[int, RankProcess] = {}
        self.spare_output: tuple[int, int] | None = None
        self._confinement = confinement
        self._dump_offsets: dict[int, int] = {}
        self.oom_kills = RecentOomKills()

    @property
    def has_every_rank(self) -> bool:
        return len(self.order.plans) == self.order.plans[0].world_size

    def start(
        self, source: ForkServerClient | None, store: Store | None, sandbox: Sandbox | None
    ) -> None:
        """Start the ranks, warm if there is a `source` and it can."""
        order = self.order
        self.folder.mkdir(exist_ok=True)
        if order.pickled:
            (self.folder / FUNCTION_FILE).write_bytes(order.pickled)
        os.chdir(order.interpreter.cwd)
        if sandbox and order.sandbox and self._confinement is None:
            self._confinement = sandbox.prepare(order, order.sandbox, self.folder)
            self._emit(None, ev.Notice(sandbox.notice(self._confinement.level)))
        with store or store_listener(order.plans[0].env["MASTER_ADDR"], order.port) as listener:
            if listener:
                master_port = listener.getsockname()[1]
            else:
                master_port = order.port
            port = {"MASTER_PORT": str(master_port)}
            for plan in order.plans:
                program = self._confined(as_file(plan.program, self.folder))
                plan = msgspec.structs.replace(plan, env=plan.env | port, program=program)
                if listener and plan.rank == 0:
                    served = [listener.fileno()]
                else:
                    served = []
                try:
                    self._start_rank(plan, served, source)
                except CannotFork as reason:
                    self._emit(None, ev.Notice(f"Started cold, because {reason}."))
                    self._start_rank(plan, served, source := None)

    def _start_rank(
        self, plan: RankPlan, store: list[int], source: ForkServerClient | None
    ) -> None:
        def cold(fds: list[int]) -> int:
            return spawn(self.order.interpreter, "cold_rank", fds[:1] + store, fds[1:], plan.env)

        def warm(source: ForkServerClient, fds: list[int]) -> int:
            source.guess(plan.program)
            source.prepare(self.order.interpreter)
            return source.fork(fds + store, check=not self.ranks)

        log = self.folder / f"rank{plan.rank}.log"
        if source:
            process = RankProcess(plan.rank, log, functools.partial(warm, source))
        else:
            process = RankProcess(plan.rank, log, cold)
        process.warm = source is not None
        assignment = Assignment(plan, str(self.folder), None, self._confinement, self.spare_output)
        self._assign(process, assignment)

    def adopt(self, rank: int, hand_over: Callable[[list[int]], int]) -> RankProcess:
        """Make a rank of a process that is running already."""
        process = RankProcess(rank, self.folder / f"rank{rank}.log", hand_over)
        self._assign(process, Assignment(self.order.plans[rank], str(self.folder)))
        return process

    def _assign(self, process: RankProcess, assignment: Assignment) -> None:
        self.ranks[process.rank] = process
        process.send(assignment)
        self._emit(process.rank, ev.Spawned(process.pid, str(process.log)))

    def _confined(self, program: Program) -> Program:
        request, confinement = self.order.sandbox, self._confinement
        if request is None or confinement is None or confinement.level == "overlay":
            return program
        launchers_own = len(program.args) - len(request.args_without_overlay)  # as --local-rank
        args = (*program.args[:launchers_own], *request.args_without_overlay)
        return msgspec.structs.replace(program, args=args)

    def exit_events(self, process: RankProcess, status: int | None) -> Iterator[ev.Event]:
        """Only a process's parent gets its `status`."""
        process.exited = True
        yield from process.read()
        oom_kill = self.oom_kills.any()
        folder, rank, start = self.folder, process.rank, self._dump_offsets.get(process.rank, 0)
        if status is None:
            reported = process.activity.phase == "ended"
            yield from postmortem.examine_unowned(folder, rank, start, oom_kill, reported=reported)
        else:
            yield postmortem.examine(
                folder, rank, os.waitstatus_to_exitcode(status), start, oom_kill
            )

    def dump_stacks(self, ranks: tuple[int, ...]) -> dict[int, list[Stack]]:
        live = [rank for rank in ranks if rank in self.ranks and not self.ranks[rank].exited]
        pids = {rank: self.ranks[rank].pid for rank in live}
        return postmortem.dump_stacks(self.folder, pids, self._dump_offsets)

    def close(self) -> None:
        for process in self.ranks.values():
            process.close()


def as_file(program: Program, folder: Path) -> Program:
    """Tracebacks, `inspect` and spawned workers all need a cell's source in a file."""
    if program.kind != "cell":
        return program
    file = folder / "cell.py"
    if not file.exists():
        file.write_text(program.target, encoding="utf-8")
    return msgspec.structs.replace(program, target=str(file))


class PortInUse(Exception):
    pass


def store_listener(address: str, port: int | None) -> socket.socket:
    """Opened here, so that the port is certain and peers can queue before rank 0 serves it."""
    try:
        if ":" in address:
            family = socket.AF_INET6
        else:
            family = socket.AF_INET
        return socket.create_server((address, port or 0), family=family, backlog=4096)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise PortInUse(f"Port {port} is in use{_holder(port or 0)}.") from None
        raise


def _holder(port: int) -> str:
    holder = port_holder(port)
    with contextlib.suppress(psutil.Error):
        if holder and holder.pid:
            return f" by pid {holder.pid} ({psutil.Process(holder.pid).name()})"
    return ""


def end_descendants(spare: Callable[[], Set[int | None]] = set) -> set[int]:
    """Kill all that this process started, directly or not, but those to `spare` and theirs."""
    ended: set[int] = set()
    give_up = time.monotonic() + KILL_DEADLINE
    while time.monotonic() < give_up and (parents := _descendants(spare)):
        for process in parents:
            ended.add(process.pid)
            with contextlib.suppress(psutil.Error):
                process.kill()
        children = [process.pid for process, parent in parents.items() if parent == os.getpid()]
        while (children := list(filter(_is_unreaped, children))) and time.monotonic() < give_up:
            time.sleep(0.001)
    return ended


def _descendants(spare: Callable[[], Set[int | None]]) -> dict[psutil.Process, int]:
    """Each with its parent's pid. Listing them reads all of the machine's processes."""
    everyone, children_to_spare = psutil.Process().children(recursive=True), spare()
    spared: set[int] = set()
    parents = {}
    for process in everyone:  # parents come first
        with contextlib.suppress(psutil.Error):
            parent = process.ppid()
            if parent in spared or (parent == os.getpid() and process.pid in children_to_spare):
                spared.add(process.pid)
            else:
                parents[process] = parent
    return parents


def _is_unreaped(pid: int) -> bool:
    try:
        return os.waitpid(pid, os.WNOHANG)[0] == 0
    except ChildProcessError:
        return False
