"""The kernel's end of the channel to the nodes."""

import contextlib
import queue
import shutil
import socket
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec
import zmq

from nbdist.common.log import log_bug
from nbdist.protocol import framing
from nbdist.protocol.commands import NodeCommand
from nbdist.protocol.events import Event

TICK = 0.25
_MAX_SOCKET_PATH = 100

_REPORTS = msgspec.msgpack.Decoder(list[framing.Report])


class Arrival(NamedTuple):
    node: int
    run: int
    rank: int | None
    event: Event


class Hub:
    """One thread owns the socket. It calls `receive` with what came, at least every tick."""

    def __init__(self, receive: Callable[[list[Arrival]], None]) -> None:
        self.folder = _private_folder()
        self.bug: str | None = None
        self._receive = receive
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        self._poller = zmq.Poller()
        self._outbox: queue.SimpleQueue[tuple[int, bytes] | None] = queue.SimpleQueue()
        self._woken, self._waker = socket.socketpair()
        self._thread = threading.Thread(target=self._run, name="nbdist-hub", daemon=True)

    def listen_privately(self) -> str:
        """Only this user can reach the address, so what passes needs no key."""
        address = f"ipc://{self.folder}/hub"
        self._socket.setsockopt(zmq.RCVHWM, 8)
        self._socket.bind(address)
        return address

    def start(self) -> None:
        self._thread.start()

    def send(self, node: int, command: NodeCommand) -> None:
        self._post((node, framing.encode(command)))

    def close(self) -> None:
        self._post(None)
        if self._thread.is_alive():
            self._thread.join()
        self._context.destroy(linger=0)
        self._woken.close()
        self._waker.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _post(self, item: tuple[int, bytes] | None) -> None:
        self._outbox.put(item)
        with contextlib.suppress(OSError):  # closed, or already due to wake
            self._waker.send(b".", socket.MSG_DONTWAIT)

    def _run(self) -> None:
        self._poller.register(self._socket, zmq.POLLIN)
        self._poller.register(self._woken.fileno(), zmq.POLLIN)
        while True:
            ready = dict(self._poller.poll(int(TICK * 1000)))
            if self._woken.fileno() in ready:
                self._woken.recv(4096)
                while not self._outbox.empty():
                    if (item := self._outbox.get()) is None:
                        return
                    self._transmit(*item)
            try:
                self._attend(ready)
            except Exception as error:  # this thread must live, or every wait would hang
                problem = f"nbdist could not handle a message: {error!r}"
                self.bug = f"{problem}. {log_bug(problem, error)}"
                self._receive([])

    def _transmit(self, node: int, body: bytes) -> None:
        self._socket.send_multipart([b"node%d" % node, body])

    def _attend(self, ready: dict[object, int]) -> None:
        if self._socket in ready:
            self._receive(self._read())
        elif not ready:
            self._receive([])

    def _read(self) -> list[Arrival]:
        try:
            sender, body = self._socket.recv_multipart()
            return arrivals_in(body, int(sender.removeprefix(b"node")))
        except (ValueError, msgspec.DecodeError):  # not from a node of ours
            return []


def arrivals_in(body: bytes, node: int) -> list[Arrival]:
    reports = _REPORTS.decode(body)
    return [Arrival(node, r.run, r.rank, framing.decode(r.event, Event)) for r in reports]


def _private_folder() -> Path:
    """Only its owner can enter it, and its path leaves room for a Unix socket's name."""
    short_enough = len(tempfile.gettempdir().encode()) < _MAX_SOCKET_PATH - 25
    if short_enough:
        parent = None
    else:
        parent = "/tmp"
    return Path(tempfile.mkdtemp(prefix="nbdist-", dir=parent))
