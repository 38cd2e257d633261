"""Gives the ranks' output, and then their exit status, to the job that would have had them."""

import contextlib
import functools
import os
import queue
import socket
import threading
from collections.abc import Callable

from nbdist.machine.peers import peer_of
from nbdist.protocol import events as ev


class Caller:
    """A process of the job that has called the node, with copies of its stdout and stderr."""

    def __init__(self, connection: socket.socket, stdout: int, stderr: int) -> None:
        self.connection, self.pid = connection, peer_of(connection)[0]
        self._streams = {"stdout": stdout, "stderr": stderr}
        for fd in (stdout, stderr):
            os.set_inheritable(fd, False)
        self._unfinished: dict[tuple[int, str], str] = {}
        # On a thread, since whatever reads the output may be slow, or wait for the node itself.
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        threading.Thread(target=self._work, name="nbdist-relay", daemon=True).start()

    def write(self, rank: int, output: ev.Output) -> None:
        """In whole lines, so that two ranks never share one."""
        text = self._unfinished.get((rank, output.stream), "") + output.text
        end = max(text.rfind("\n"), text.rfind("\r")) + 1
        self._unfinished[rank, output.stream] = text[end:]
        self._tasks.put(functools.partial(self._write, output.stream, text[:end]))

    def close(self, status: int | None = None, error_text: str = "") -> None:
        for (_, stream), text in [*self._unfinished.items(), ((0, "stderr"), error_text)]:
            self._tasks.put(functools.partial(self._write, stream, text))
        self._tasks.put(functools.partial(self._close, status))
        self._tasks.put(None)

    def _work(self) -> None:
        for task in iter(self._tasks.get, None):
            with contextlib.suppress(OSError):  # as with `| head`
                task()

    def _write(self, stream: str, text: str) -> None:
        data = text.encode()
        while data:
            data = data[os.write(self._streams[stream], data) :]

    def _close(self, status: int | None) -> None:
        for fd in self._streams.values():
            os.close(fd)
        with self.connection:
            if status is not None:
                self.connection.send(bytes([status]))
