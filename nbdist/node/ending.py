"""What a run's ranks get before they are killed: time for their writes, and for their handlers."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Collection, Generator, Iterator
from pathlib import Path

import psutil

from nbdist.common.units import duration
from nbdist.common.wording import name_ranks
from nbdist.machine.open_files import open_for_writing
from nbdist.node.process import RankProcess
from nbdist.node.ranks import RankSupervisor
from nbdist.node.sandbox.places import Places
from nbdist.node.writes import WriteWatch
from nbdist.protocol import commands as cmd
from nbdist.protocol import events as ev

LONGEST_WRITE = 600.0
BETWEEN_FILES = 5.0  # seconds that a script may take to begin its checkpoint's next file
ANSWER_DEADLINE = 2.0  # after that, native code holds the rank's GIL
CLOSE_DEADLINE = 10.0  # for a script that has ended to close its files, where no grace is due
NOTICEABLE = 1.0

# The node's own requests. The kernel's are positive.
_MOVE, _SIGNAL, _HANDLER, _EXIT = -1, -2, -3, -4


class Ending:
    """Call `advance` until it returns True, and pass the ranks' answers to `hear` meanwhile."""

    def __init__(
        self,
        supervisor: RankSupervisor,
        tell: Callable[[str], None],
        order: cmd.PrepareToEnd,
    ) -> None:
        self._supervisor, self._tell = supervisor, tell
        self._signal, self._stuck, self._way_out = order.signal, order.stuck, order.way_out
        self._ignored: list[Path] = [supervisor.folder]
        self._ignored += Places(supervisor.order.interpreter).library_caches()
        self._watch = WriteWatch()
        self._answers: dict[tuple[int, int], bool] = {}  # by rank and request
        self._steps = self._run()

    def advance(self) -> bool:
        try:
            return next(self._steps, "over") == "over"
        except SystemExit:  # the node was signalled just now, which must not cut the wait short
            self._steps = self._run()
            raise

    def hear(self, rank: int, answer: ev.Answered) -> None:
        self._answers[rank, answer.request] = bool(answer.value)

    def _run(self) -> Iterator[None]:
        if self._supervisor.order.sandbox is None:  # nothing that a rerun writes is kept
            yield from self._wait_for_writes()
            yield from self._wait_for_exits()

    def _live(self) -> list[RankProcess]:
        return [process for process in self._supervisor.ranks.values() if not process.exited]

    # Writes

    def _wait_for_writes(self) -> Iterator[None]:
        began, told = time.monotonic(), False
        for process in self._live():
            process.activity.count_writes(process.pid)
        if not (writes := self._writes_unless_frozen()):
            return
        self._run_to_next_step(writes)
        while writes := self._writes_unless_frozen():
            what = f"{name_ranks(writes)} to finish writing {next(iter(writes.values()))}"
            waited = time.monotonic() - began
            if waited > LONGEST_WRITE:
                self._tell(f"Stopped waiting for {what} after {duration(waited)}.")
                return
            if waited > NOTICEABLE and not told:
                told = True
                self._tell(f"Waiting for {what}.{self._way_out}")
            yield

    def _run_to_next_step(self, writers: Collection[int]) -> None:
        """By then a save is over, and no other can begin. Peers may have a part in it."""
        live = self._live()
        cut_in = any(p.rank in writers and p.activity.phase == "interrupted" for p in live)
        for process in live:
            if cut_in and process.activity.phase == "interrupted":
                process.send(cmd.Resume(_MOVE, cmd.Goal(), 0))
                process.send(cmd.Pause(_MOVE))
            elif process.activity.phase == "running":
                process.send(cmd.Pause(_MOVE))

    def _writes_unless_frozen(self) -> dict[int, str]:
        """If there are none, the ranks are left frozen, so that none begins before the kill."""
        families = _families(self._live())
        writes = self._writes(families)
        # Handlers have yet to run, or another node's save may need these ranks.
        if writes or self._signal is not None or not self._supervisor.has_every_rank:
            return writes
        running = [process for process in families if process.activity.phase == "running"]
        _signal_all(running, signal.SIGSTOP)
        if running and (writes := self._writes(families)):
            _signal_all(running, signal.SIGCONT)
        return writes

    def _writes(self, families: dict[RankProcess, list[int]]) -> dict[int, str]:
        """What each rank, with its children, is in the middle of writing."""
        writes, now = {}, time.time()
        for process, pids in families.items():
            activity = process.activity
            running = activity.phase in ("running", "interrupted")
            for file in (file for pid in pids for file in open_for_writing(pid, self._ignored)):
                if self._watch.in_mid_write(
                    file, now, running=running, kept_open=activity.kept_open
                ):
                    writes[process.rank], activity.saved_at = file.path, time.monotonic()
            if running and time.monotonic() - activity.saved_at < BETWEEN_FILES:
                writes.setdefault(process.rank, "its files")
        return writes

    # Exits

    def _wait_for_exits(self) -> Iterator[None]:
        began, told = time.monotonic(), False
        limit = CLOSE_DEADLINE if self._signal is None else self._supervisor.order.grace
        exits = {process: self._exit(process) for process in self._live()}
        while True:
            for process, steps in list(exits.items()):
                if process.exited or next(steps, "over") == "over":
                    del exits[process]
                    if self._signal is not None:  # which frees its peers, as under the launcher
                        _signal_all([process], signal.SIGKILL)
            if not exits:
                return
            ranks, waited = name_ranks(p.rank for p in exits), time.monotonic() - began
            if waited > limit:
                self._tell(f"Killed {ranks}, which did not exit within {duration(limit)}.")
                return
            if waited > 2 * NOTICEABLE and not told:
                told = True
                self._tell(f"Waiting up to {duration(limit)} for {ranks} to exit.{self._way_out}")
            yield

    def _exit(self, process: RankProcess) -> Iterator[None]:
        """Ends when the rank may be killed."""
        activity, number = process.activity, self._signal
        if activity.phase == "not begun":
            return
        if not activity.has_ended():
            if number is None or not (yield from self._signal_handler(process, number)):
                return
            while not activity.has_ended():
                if activity.phase == "paused":  # at a breakpoint()
                    process.send(cmd.Resume(_MOVE, cmd.Goal(), 0))
                yield
        if number is None and not open_for_writing(process.pid, self._ignored):
            return
        process.send(cmd.Ask(_EXIT, "exit_script", {"at_exit": number is not None}))
        while self._answers.get((process.rank, _EXIT), True):
            yield

    def _signal_handler(self, process: RankProcess, number: int) -> Generator[None, None, bool]:
        """Returns whether the script goes on to its own end."""
        process.send(cmd.Ask(_SIGNAL, "expect_signal", {"number": number}))
        give_up = time.monotonic() + ANSWER_DEADLINE
        while (handled := self._answers.get((process.rank, _SIGNAL))) is None:
            if time.monotonic() > give_up:
                break
            yield
        stuck = process.rank in self._stuck or process.activity.phase == "broken off"
        if handled is False or (handled is None and stuck):
            return False
        if not stuck:
            _signal_all([process], number)
            _signal_all([process], signal.SIGCONT)
            return True
        process.send(cmd.Ask(_HANDLER, "call_handler", {"number": number}, stalled=True))
        while (goes_on := self._answers.get((process.rank, _HANDLER))) is None:
            yield
        return goes_on


def stuck_ranks(supervisor: RankSupervisor) -> tuple[int, ...]:
    """As far as a node can tell without the kernel: beside a failed rank, or in a deadlock."""
    now, ranks = time.monotonic(), supervisor.ranks.values()
    running = [p for p in ranks if not p.exited and not p.activity.has_ended()]
    blocked = [p for p in running if now - p.activity.blocked_since > NOTICEABLE]
    deadlock = blocked == running and supervisor.has_every_rank
    if deadlock or any(p.activity.failed for p in ranks):
        return tuple(p.rank for p in blocked)
    return ()


def _families(ranks: list[RankProcess]) -> dict[RankProcess, list[int]]:
    """Each rank's pid with those of its descendants, from one pass over the machine's processes."""
    families = {process: [process.pid] for process in ranks}
    for descendant in psutil.Process().children(recursive=True):  # parents come first
        with contextlib.suppress(psutil.Error):
            parent = descendant.ppid()
            for pids in families.values():
                if parent in pids:
                    pids.append(descendant.pid)
    return families


def _signal_all(processes: list[RankProcess], number: int) -> None:
    for process in processes:
        if not process.exited:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, number)
