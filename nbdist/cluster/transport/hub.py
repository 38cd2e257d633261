"""The kernel's end of the channel to the nodes."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec
import zmq

from nbdist.cluster.transport.socket_thread import SocketThread
from nbdist.common.log import describe_bug
from nbdist.protocol import framing
from nbdist.protocol.events import Event

_MAX_SOCKET_PATH = 100

_REPORTS = msgspec.msgpack.Decoder(list[framing.Report])


class Arrival(NamedTuple):
    node: int
    run: int
    rank: int | None
    event: Event


class Hub(SocketThread[int]):
    """It calls `receive` with what came, at least every tick."""

    def __init__(self, receive: Callable[[list[Arrival]], None]) -> None:
        super().__init__(zmq.ROUTER, "nbdist-hub")
        self.folder = _private_folder()
        self.bug: str | None = None
        self._receive = receive

    def listen_privately(self) -> str:
        """Only this user can reach the address, so what passes needs no key."""
        address = f"ipc://{self.folder}/hub"
        self._socket.setsockopt(zmq.RCVHWM, 8)
        self._socket.bind(address)
        return address

    def close(self, linger_ms: int = 0) -> None:
        super().close(linger_ms)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _failed(self, error: Exception) -> None:
        if self.bug is None:
            self.bug = describe_bug("nbdist could not handle a message", error)
        with contextlib.suppress(Exception):  # the nodes have yet to get their last commands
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
