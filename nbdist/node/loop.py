"""What every kind of node does: commands in from the kernel, events out to it."""

import contextlib
import os
import queue
import signal
import socket
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Generic, TypeVar

import msgspec
import zmq

from nbdist.node.process import RankLink
from nbdist.node.sampling import Sampler
from nbdist.node.silence import SilenceWatch
from nbdist.protocol import commands as cmd
from nbdist.protocol import events as ev
from nbdist.protocol import framing
from nbdist.protocol.version import __version__

ABANDONED = signal.SIGUSR2  # from a thread that finds an unattended run's keeper gone
LARGE_EVENT = 2**21
SAMPLE_QUICKLY_FOR = 2.0  # seconds after a rank's last news

Process = TypeVar("Process", bound=RankLink)


class Abandoned(Exception):
    """The process that keeps an unattended run has failed, or is gone."""


class NodeLoop(Generic[Process]):
    unattended = False

    def __init__(self, kernel: "zmq.Socket[bytes]", folder: Path) -> None:
        self._kernel, self._folder = kernel, folder
        self._run = 0
        self._poll_ms = -1  # no timeout
        self._reports: list[framing.Report] = []
        self._samples: queue.SimpleQueue[ev.Sampled] = queue.SimpleQueue()
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._sampler = Sampler(self._sampled)
        self._silence = SilenceWatch()

    def serve(self) -> None:
        """Returns on `Quit`."""
        self._join()
        while not isinstance(command := self._turn(), cmd.Quit):
            if isinstance(command, cmd.GoOnAlone):
                raise Abandoned
            if command is not None:
                self._obey(command)

    def _turn(self) -> cmd.NodeCommand | None:
        """Wait for news and pass it on. Returns the kernel's command, if one has come."""
        self._flush()
        ready = self._poll()
        for process in self._processes():
            process.flush()
            if not ready.isdisjoint(process.readable()):
                for event in process.read():
                    if not _is_routine(event):
                        self._sampler.busy_until = time.monotonic() + SAMPLE_QUICKLY_FOR
                    self._from_rank(process, event)
        if woken := self._woken.fileno() in ready:
            self._woken.recv(4096)
        self._attend(ready)
        while woken and not self._samples.empty():
            self._pass_on(self._samples.get())
        if self._kernel not in ready:
            return None
        command: cmd.NodeCommand = framing.decode(self._kernel.recv(), cmd.NodeCommand)
        return command

    def _processes(self) -> Sequence[Process]:
        raise NotImplementedError

    def _from_rank(self, process: Process, event: ev.Event) -> None:
        raise NotImplementedError

    def _attend(self, ready: set[object]) -> None:
        """See to processes that have come or gone."""
        raise NotImplementedError

    def _obey(self, command: cmd.NodeCommand) -> None:
        raise NotImplementedError

    def pass_signal_on(self, number: int) -> None:
        """The node was signalled from outside, or has lost its kernel. `clean_up` follows."""

    def go_on_alone(self) -> int:
        """See an unattended run's training to its end. Returns its exit status."""
        raise NotImplementedError

    def clean_up(self) -> None:
        """The node is about to exit."""
        raise NotImplementedError

    def _listeners(self) -> list[int]:
        """More descriptors to wake up for."""
        return []

    def _poll(self) -> set[object]:
        watched: list[tuple[object, int]] = [(self._kernel, zmq.POLLIN)]
        watched += [(fd, zmq.POLLIN) for fd in (self._woken.fileno(), *self._listeners())]
        for process in self._processes():
            watched += [(fd, zmq.POLLIN) for fd in process.readable()]
            if process.outbox:
                watched.append((process.link.fileno(), zmq.POLLOUT))
        return {source for source, _ in zmq.zmq_poll(watched, self._poll_ms)}  # type: ignore[arg-type]

    def _emit(self, rank: int | None, event: ev.Event) -> None:
        body = framing.encode(event)
        self._reports.append(framing.Report(self._run, rank, msgspec.Raw(body)))
        if len(body) > LARGE_EVENT:  # several of them would be over the limit for one message
            self._flush()

    def _flush(self) -> None:
        if self._reports:
            self._kernel.send(framing.encode(self._reports))
            self._reports = []

    def _join(self) -> None:
        self._emit(None, ev.Joined(socket.gethostname(), os.getpid(), __version__))

    def _sampled(self, sample: ev.Sampled) -> None:
        self._samples.put(sample)
        with contextlib.suppress(BlockingIOError):
            self._waker.send(b".")

    def _pass_on(self, sample: ev.Sampled) -> None:
        self._emit(None, sample)

    def _answer_for_silent_ranks(self, folder: Path, sample: ev.Sampled) -> None:
        for rank, event in self._silence.check(folder, sample):
            self._emit(rank, event)


def _is_routine(event: ev.Event) -> bool:
    steady = isinstance(event, ev.RankStatus) and event.step > ev.STEADY_AFTER
    return steady or isinstance(event, ev.Output)
