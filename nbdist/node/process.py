"""One rank's process, seen from its node: its link, its output and its log."""

import codecs
import contextlib
import os
import select
import socket
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Literal

from nbdist.node.activity import Activity
from nbdist.protocol import events as ev
from nbdist.protocol import framing

CHUNK = 2**16
CHUNKS_PER_TURN = 16  # a pipe's whole content, yet a flood cannot starve the other ranks

Stream = Literal["stdout", "stderr"]


class RankLink:
    """The node's end of the connection to one rank."""

    def __init__(self, link: socket.socket) -> None:
        self.link = link
        self.link.setblocking(False)
        self.outbox = bytearray()
        self._unframer = framing.Unframer()

    def readable(self) -> list[int]:
        if self.link.fileno() >= 0:
            return [self.link.fileno()]
        return []

    def send(self, message: object) -> None:
        """Never blocks: a rank that is stopped or stuck must not stop its node."""
        if self.link.fileno() >= 0:
            self.outbox += framing.frame(message)
            self.flush()

    def flush(self) -> None:
        try:
            while self.outbox:
                del self.outbox[: self.link.send(self.outbox)]
        except BlockingIOError:
            pass
        except OSError:
            self.outbox.clear()

    def read(self) -> Iterator[ev.Event]:
        for message in self._read_link():
            yield framing.decode(message, ev.Event)

    def _read_link(self) -> list[bytes]:
        if self.link.fileno() < 0:
            return []
        data, ended = _drain(self.link.fileno())
        if ended:
            self.link.close()
            self.outbox.clear()
        return self._unframer.feed(data)


class RankProcess(RankLink):
    def __init__(self, rank: int, log: Path, spawn: Callable[[list[int]], int]) -> None:
        """`spawn` gets the rank's ends of its link, stdout and stderr, and returns its pid."""
        self.rank, self.log = rank, log
        ours, theirs = socket.socketpair()
        super().__init__(ours)
        (out, their_out), (err, their_err) = os.pipe(), os.pipe()
        self.pipes: dict[int, Stream] = {out: "stdout", err: "stderr"}
        self._log_fd: int | None = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        try:
            self.pid = spawn([theirs.fileno(), their_out, their_err])
        except BaseException:
            self.close()
            raise
        finally:
            theirs.close()
            os.close(their_out)
            os.close(their_err)
        for fd in self.readable():
            os.set_blocking(fd, False)
        self.activity = Activity()
        self.warm = False
        self.exited = False
        self._decoders = {fd: codecs.getincrementaldecoder("utf-8")("replace") for fd in self.pipes}

    def readable(self) -> list[int]:
        return [*self.pipes, *super().readable()]

    def read(self) -> Iterator[ev.Event]:
        """What was printed arrives before later events, yet after the start of its cell."""
        output: list[ev.Event] = []
        events: list[ev.Event] = []
        while True:  # until the link has said nothing since the pipes were read
            output += [event for fd in _with_news(self.pipes) for event in self._read_pipe(fd)]
            if not (messages := self._read_link()):
                break
            events += [framing.decode(message, ev.Event) for message in messages]
        yield from (event for event in events if isinstance(event, ev.CellBegan))
        yield from output
        yield from (event for event in events if not isinstance(event, ev.CellBegan))

    def _read_pipe(self, fd: int) -> Iterator[ev.Event]:
        data, ended = _drain(fd)
        if text := self._decoders[fd].decode(data, ended):
            yield ev.Output(text, self.pipes[fd])
        if ended:
            os.close(fd)
            del self.pipes[fd]
        if data and self._log_fd is not None:
            try:
                while data:  # the write that fills a disk is only cut short
                    data = data[os.write(self._log_fd, data) :]
            except OSError as error:
                self._close_log()
                yield ev.Notice(f"The ranks' logs on disk are incomplete: {error.strerror}.")

    def _close_log(self) -> None:
        if self._log_fd is not None:
            os.close(self._log_fd)
            self._log_fd = None

    def close(self) -> None:
        self.link.close()
        while self.pipes:
            os.close(self.pipes.popitem()[0])
        self._close_log()


def _with_news(fds: Iterable[int]) -> list[int]:
    """One question for all is quicker than a failed read of each."""
    poller = select.poll()
    for fd in fds:
        poller.register(fd, select.POLLIN)
    return [fd for fd, _ in poller.poll(0)]


def _drain(fd: int) -> tuple[bytes, bool]:
    """What can be read now, and whether the other end has closed."""
    chunks = []
    with contextlib.suppress(BlockingIOError):
        for _ in range(CHUNKS_PER_TURN):
            try:
                chunks.append(os.read(fd, CHUNK))
            except ConnectionResetError:
                chunks.append(b"")
            if not chunks[-1]:
                return b"".join(chunks), True
    return b"".join(chunks), False
