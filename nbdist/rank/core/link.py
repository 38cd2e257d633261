"""A rank's connection to its node."""

import contextlib
import socket
import threading

from nbdist.protocol import framing
from nbdist.protocol.commands import RankCommand
from nbdist.protocol.events import Event


class Link:
    """A plain socket, so that an event has left the process by the time `send` returns."""

    def __init__(self, stream: socket.socket) -> None:
        self._stream = stream
        self._lock = threading.RLock()

    def send(self, event: Event) -> None:
        data = framing.frame(event)
        # If the node is gone, `receive` says so; the script's thread must not be the one to fail.
        with self._lock, contextlib.suppress(OSError):
            self._stream.sendall(data)

    def receive(self) -> RankCommand:
        """Raises `EOFError` or `OSError` when the node is gone."""
        command: RankCommand = framing.decode(framing.receive(self._stream), RankCommand)
        return command

    def fileno(self) -> int:
        return self._stream.fileno()

    def close(self) -> None:
        self._stream.close()
