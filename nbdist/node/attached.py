"""The node for processes that attach. It starts none of them, and ends none."""

import contextlib
import os
import re
import signal
import socket
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec
import zmq

from nbdist.machine.peers import peer_of
from nbdist.node import postmortem
from nbdist.node.loop import NodeLoop
from nbdist.node.process import RankLink
from nbdist.protocol import commands as cmd
from nbdist.protocol import crash_files, framing
from nbdist.protocol import events as ev
from nbdist.protocol.nodes import Admission, Admit, Knocked, Vanished

_FATAL = re.compile(rb"Fatal Python error: (Segmentation|Aborted|Bus|Floating|Illegal)")
_SIGNALS = {
    b"Segmentation": signal.SIGSEGV,
    b"Aborted": signal.SIGABRT,
    b"Bus": signal.SIGBUS,
    b"Floating": signal.SIGFPE,
    b"Illegal": signal.SIGILL,
}


class Guest(RankLink):
    def __init__(self, link: socket.socket, pid: int) -> None:
        super().__init__(link)
        self.pid = pid
        self.rank: int | None = None  # until the kernel has admitted it
        self.leaving = False  # it has said how it ends


class Watcher(NodeLoop[Guest]):
    def __init__(
        self,
        kernel: "zmq.Socket[bytes]",
        folder: Path,
        door: socket.socket,
        ending: Callable[[], str | None],
    ) -> None:
        super().__init__(kernel, folder)
        self._door, self._ending = door, ending
        self._guests: list[Guest] = []
        self._dump_offsets: dict[int, int] = {}
        self._oom_kills = deque([postmortem.oom_kills()], maxlen=20)

    def wind_up(self) -> None:
        unanswered = [guest.link for guest in self._guests if guest.rank is None]
        turn_away(self._door, unanswered, self._ending() or "The notebook has stopped watching.")
        for guest in self._guests:
            guest.link.close()

    def _processes(self) -> list[Guest]:
        return self._guests

    def _doors(self) -> list[int]:
        return [self._door.fileno()]

    def _attend(self, ready: set[object]) -> None:
        if self._door.fileno() in ready:
            link, _ = self._door.accept()
            pid, user = peer_of(link)
            if user == os.geteuid():
                self._guests.append(Guest(link, pid))
            else:
                link.close()
        for guest in [guest for guest in self._guests if not guest.readable()]:
            self._guests.remove(guest)
            if guest.rank is not None:
                self._see_off(guest, guest.rank)

    def _from_rank(self, process: Guest, event: ev.Event) -> None:
        if isinstance(event, Knocked):
            self._emit(None, msgspec.structs.replace(event, pid=process.pid))
        elif process.rank is not None and not isinstance(event, ev.Imported):
            if isinstance(event, ev.Finished | ev.Failed | ev.Resumed):
                process.leaving = not isinstance(event, ev.Resumed)
            self._emit(process.rank, event)

    def _obey(self, command: cmd.NodeCommand) -> None:
        by_rank = {guest.rank: guest for guest in self._guests if guest.rank is not None}
        match command:
            case Admit():
                self._admit(command)
            case cmd.Deliver():
                for rank in by_rank.keys() & command.ranks:
                    by_rank[rank].send(command.command)
            case cmd.DumpStacks():
                asked = {rank: by_rank[rank] for rank in by_rank.keys() & command.ranks}
                pids = {rank: g.pid for rank, g in asked.items() if _answers_dump_signal(g)}
                stacks = postmortem.dump_stacks(self._folder, pids, self._dump_offsets)
                for rank in asked:
                    self._emit(rank, ev.Answered(command.request, stacks.get(rank)))

    def _admit(self, admit: Admit) -> None:
        rank = admit.plan.rank
        for file in self._folder.glob(f"rank{rank}.*"):  # an earlier job's
            file.unlink()
        self._dump_offsets.pop(rank, None)
        guest = next((g for g in self._guests if g.pid == admit.pid and g.rank is None), None)
        if guest is None:
            self._emit(rank, ev.Exited(0))
            return
        guest.rank, self._sampler.pids[rank] = rank, guest.pid
        guest.send(Admission(cmd.Assignment(admit.plan, str(self._folder))))
        self._sampler.sample_soon()

    def _see_off(self, guest: Guest, rank: int) -> None:
        """Only a parent learns an exit status, but a crash leaves its name in the stack dump."""
        self._sampler.pids.pop(rank, None)
        start, dump = self._dump_offsets.get(rank, 0), b""
        with contextlib.suppress(OSError):
            dump = crash_files.stacks_file(self._folder, rank).read_bytes()[start:]
        fatal = _FATAL.search(dump)
        if not fatal and not guest.leaving:
            self._emit(rank, Vanished(postmortem.oom_kills() != self._oom_kills[0]))
        code = -_SIGNALS[fatal[1]] if fatal else 0
        self._emit(rank, postmortem.examine(self._folder, rank, code, start, oom_kill=False))

    def _pass_on(self, sample: ev.Sampled) -> None:
        resident = {r: count for r, count in sample.resident.items() if r in self._sampler.pids}
        sample = msgspec.structs.replace(sample, resident=resident)
        super()._pass_on(sample)
        self._answer_for_silent_ranks(self._folder, sample)
        self._oom_kills.append(postmortem.oom_kills())


def _answers_dump_signal(guest: Guest) -> bool:
    """The signal would end a process that has no handler for it, as one that is exiting."""
    try:
        status = Path(f"/proc/{guest.pid}/status").read_text()
    except OSError:
        return False
    caught = re.search(r"^SigCgt:\s*(\w+)", status, re.MULTILINE)
    return not guest.leaving and bool(
        caught and int(caught[1], 16) >> crash_files.DUMP_SIGNAL - 1 & 1
    )


def turn_away(door: socket.socket, unanswered: Sequence[socket.socket], why: str) -> None:
    """Tell each process that asked to attach why it will not be watched."""
    links = list(unanswered)
    door.setblocking(False)
    with door, contextlib.suppress(OSError):
        while True:
            links.append(door.accept()[0])
    for link in links:
        with contextlib.suppress(OSError):
            link.sendall(framing.frame(Admission(None, why)))
