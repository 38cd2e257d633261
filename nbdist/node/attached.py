"""The node for processes that attach. It starts none of them, and ends none."""

import contextlib
import os
import re
import socket
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec
import zmq

from nbdist.machine.oom import RecentOomKills
from nbdist.machine.peers import peer_of
from nbdist.node import postmortem
from nbdist.node.loop import NodeLoop
from nbdist.node.process import RankLink
from nbdist.protocol import commands as cmd
from nbdist.protocol import crash_files, framing
from nbdist.protocol import events as ev
from nbdist.protocol.nodes import Admission, Admit, AttachRequested


class AttachedProcess(RankLink):
    def __init__(self, link: socket.socket, pid: int) -> None:
        super().__init__(link)
        self.pid = pid
        self.rank: int | None = None  # until the kernel has admitted it
        self.leaving = False  # it has said how it ends


class AttachNode(NodeLoop[AttachedProcess]):
    def __init__(
        self,
        kernel: "zmq.Socket[bytes]",
        folder: Path,
        listener: socket.socket,
        ending: Callable[[], str | None],
    ) -> None:
        super().__init__(kernel, folder)
        self._listener, self._ending = listener, ending
        self._attached: list[AttachedProcess] = []
        self._dump_offsets: dict[int, int] = {}
        self._oom_kills = RecentOomKills()

    def clean_up(self) -> None:
        unanswered = [attached.link for attached in self._attached if attached.rank is None]
        refuse_all(
            self._listener, unanswered, self._ending() or "The notebook has stopped watching."
        )
        for attached in self._attached:
            attached.link.close()

    def _processes(self) -> list[AttachedProcess]:
        return self._attached

    def _listeners(self) -> list[int]:
        return [self._listener.fileno()]

    def _attend(self, ready: set[object]) -> None:
        if self._listener.fileno() in ready:
            link, _ = self._listener.accept()
            pid, user = peer_of(link)
            if user == os.geteuid():
                self._attached.append(AttachedProcess(link, pid))
            else:
                link.close()
        for attached in [attached for attached in self._attached if not attached.readable()]:
            self._attached.remove(attached)
            if attached.rank is not None:
                self._report_exit(attached, attached.rank)

    def _from_rank(self, process: AttachedProcess, event: ev.Event) -> None:
        if isinstance(event, AttachRequested):
            self._emit(None, msgspec.structs.replace(event, pid=process.pid))
        elif process.rank is not None and not isinstance(event, ev.Imported):
            if isinstance(event, ev.Finished | ev.Failed | ev.Resumed):
                process.leaving = not isinstance(event, ev.Resumed)
            self._emit(process.rank, event)

    def _obey(self, command: cmd.NodeCommand) -> None:
        by_rank = {
            attached.rank: attached for attached in self._attached if attached.rank is not None
        }
        match command:
            case Admit():
                self._admit(command)
            case cmd.Deliver():
                for rank in by_rank.keys() & command.ranks:
                    by_rank[rank].send(command.command)
            case cmd.DumpStacks():
                asked = {rank: by_rank[rank] for rank in by_rank.keys() & command.ranks}
                pids = {rank: p.pid for rank, p in asked.items() if _answers_dump_signal(p)}
                stacks = postmortem.dump_stacks(self._folder, pids, self._dump_offsets)
                for rank in asked:
                    self._emit(rank, ev.Answered(command.request, stacks.get(rank)))

    def _admit(self, admit: Admit) -> None:
        rank = admit.plan.rank
        for file in self._folder.glob(f"rank{rank}.*"):  # an earlier job's
            file.unlink()
        self._dump_offsets.pop(rank, None)
        attached = next((p for p in self._attached if p.pid == admit.pid and p.rank is None), None)
        if attached is None:
            self._emit(rank, ev.Exited(0))
            return
        attached.rank, self._sampler.pids[rank] = rank, attached.pid
        attached.send(Admission(cmd.Assignment(admit.plan, str(self._folder))))
        self._sampler.sample_soon()

    def _report_exit(self, attached: AttachedProcess, rank: int) -> None:
        self._sampler.pids.pop(rank, None)
        start, oom_kill = self._dump_offsets.get(rank, 0), self._oom_kills.any()
        for event in postmortem.examine_unowned(
            self._folder, rank, start, oom_kill, reported=attached.leaving
        ):
            self._emit(rank, event)

    def _pass_on(self, sample: ev.Sampled) -> None:
        resident = {r: count for r, count in sample.resident.items() if r in self._sampler.pids}
        sample = msgspec.structs.replace(sample, resident=resident)
        super()._pass_on(sample)
        self._answer_for_silent_ranks(self._folder, sample)
        self._oom_kills.sample()


def _answers_dump_signal(attached: AttachedProcess) -> bool:
    """The signal would end a process that has no handler for it, as one that is exiting."""
    try:
        status = Path(f"/proc/{attached.pid}/status").read_text()
    except OSError:
        return False
    caught = re.search(r"^SigCgt:\s*(\w+)", status, re.MULTILINE)
    if attached.leaving or caught is None:
        return False
    bit = 1 << (crash_files.DUMP_SIGNAL - 1)
    return bool(int(caught[1], 16) & bit)


def refuse_all(listener: socket.socket, unanswered: Sequence[socket.socket], why: str) -> None:
    """Tell each process that asked to attach why it will not be watched."""
    links = list(unanswered)
    listener.setblocking(False)
    with listener, contextlib.suppress(OSError):
        while True:
            links.append(listener.accept()[0])
    for link in links:
        with contextlib.suppress(OSError):
            link.sendall(framing.frame(Admission(None, why)))
