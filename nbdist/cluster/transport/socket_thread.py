"""A ZeroMQ socket with the one thread that may use it."""

import contextlib
import queue
import socket
import threading
from typing import Generic, TypeVar

import zmq

from nbdist.protocol import framing

TICK = 0.25

Peer = TypeVar("Peer")


class SocketThread(Generic[Peer]):
    """It calls `_attend` with what is ready, at least every tick."""

    def __init__(self, kind: int, name: str) -> None:
        self._context = zmq.Context()
        self._socket = self._context.socket(kind)
        self._poller = zmq.Poller()
        self._outbox: queue.SimpleQueue[tuple[Peer, bytes] | None] = queue.SimpleQueue()
        self._woken, self._waker = socket.socketpair()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def send(self, peer: Peer, message: object) -> None:
        self._post((peer, framing.encode(message)))

    def close(self, linger_ms: int = 0) -> None:
        self._post(None)
        if self._thread.is_alive():
            self._thread.join()
        self._release(linger_ms)

    def _release(self, linger_ms: int = 0) -> None:
        self._context.destroy(linger=linger_ms)
        self._woken.close()
        self._waker.close()

    def _post(self, item: tuple[Peer, bytes] | None) -> None:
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
                self._failed(error)

    def _transmit(self, peer: Peer, body: bytes) -> None:
        raise NotImplementedError

    def _attend(self, ready: dict[object, int]) -> None:
        raise NotImplementedError

    def _failed(self, error: Exception) -> None:
        raise NotImplementedError
