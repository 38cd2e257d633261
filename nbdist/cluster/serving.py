"""Lets its owner's notebooks reach a detached or held run. One of them at a time drives it."""

import io
import shlex
import threading
import time
from typing import Any

import msgspec
import zmq

from nbdist.cluster.live import LiveCore
from nbdist.cluster.requests import Request
from nbdist.cluster.transport.listener import SecureListener, expect_heartbeats
from nbdist.cluster.transport.socket_thread import TICK, SocketThread
from nbdist.common.log import describe_bug, log_bug
from nbdist.errors import NbdistError
from nbdist.launching.spec import decode_spec, encode_spec
from nbdist.machine import live_runs
from nbdist.machine.addresses import Endpoint
from nbdist.protocol import framing
from nbdist.protocol import reopening as messages
from nbdist.protocol.reopening import Call, Visitor
from nbdist.protocol.run_events import Entry
from nbdist.protocol.version import __version__
from nbdist.recording.condensing import for_views

LINGER_MS = 5000  # for the last messages

_LOOKING = ("wait", "stacks", "peek", "locate", "recording")
_ENDING = ("stop", "end")
_DRIVING = (
    *("step", "resume", "next", "interrupt", "interrupt_cells", "restart", "release"),
    *("break_at", "clear_breaks", "request", *_ENDING),
)


class RunServer(SocketThread[bytes]):
    def __init__(self, cluster: LiveCore, listen: Endpoint, situation: str) -> None:
        """`situation` begins the note that says how to reach the run and how to stop it."""
        super().__init__(zmq.ROUTER, "nbdist-server")
        self._cluster, self._run_id = cluster, cluster.recorder.id
        file = shlex.quote(str(cluster.recorder.file))
        self._note = (
            f"{situation} While the ranks live, `%dist_open {file}` takes the run up, and "
            f"`nbdist stop {file}` ends it."
        )
        self._visitors: dict[bytes, Visitor] = {}  # all of this is under the cluster's lock
        self._driver: bytes | None = None
        self._announced: object = None
        self._ticked = 0.0
        self._ended_by: bytes | None = None
        self._socket.sndhwm, self._socket.router_mandatory = 0, True
        expect_heartbeats(self._socket)
        try:
            self._listener = SecureListener(self._socket, listen)
            live_runs.post(self._run_id, self._listener.address)
        except BaseException:
            self._release()
            raise
        self._poller.register(self._listener.authenticator, zmq.POLLIN)
        self._poller.register(self._listener.monitor, zmq.POLLIN)
        cluster.tell(self._note, while_live=True)
        cluster.listen(self._hear)
        self.start()

    def serve(self, seconds: float) -> None:
        """For that long, and beyond it while a notebook drives the run, or until that is ended."""
        deadline = time.monotonic() + seconds

        def over() -> bool:
            unwanted = self._cluster.state.stopped and not self._visitors
            overdue = self._driver is None and time.monotonic() > deadline
            # A message that is sent just before the socket closes may be lost.
            ended = self._ended_by is not None and self._ended_by not in self._visitors
            return ended or unwanted or overdue

        with self._cluster.lock:
            self._cluster.lock.wait_for(over)

    def close(self, linger_ms: int = LINGER_MS) -> None:
        live_runs.withdraw(self._run_id)
        self._cluster.unlisten(self._hear)
        super().close(linger_ms)

    # The socket's thread

    def _attend(self, ready: dict[object, int]) -> None:
        if self._listener.authenticator in ready:
            self._listener.authenticate()
        if self._listener.monitor in ready:
            self._listener.refused_someone()
        if self._socket in ready:
            peer, *pieces = self._socket.recv_multipart()
            call = msgspec.msgpack.decode(b"".join(pieces), type=Call)
            threading.Thread(target=self._answer, args=[peer, call], daemon=True).start()
        if time.monotonic() > self._ticked + TICK:
            self._ticked = time.monotonic()
            with self._cluster.lock:
                self._cluster.tell(self._note, while_live=True)  # a restart begins with no notes
                self._update([])
                self._cluster.lock.notify_all()

    def _transmit(self, peer: bytes, body: bytes) -> None:
        try:
            self._socket.send_multipart([peer, body], zmq.NOBLOCK)
        except zmq.ZMQError:
            with self._cluster.lock:
                self._forget(peer)

    def _failed(self, error: Exception) -> None:
        log_bug("nbdist could not read a notebook's message", error)

    # Under the cluster's lock

    def _hear(self, entry: Entry) -> None:
        if self._visitors and (kept := for_views(entry)):
            self._update([kept])

    def _update(self, entries: list[Entry]) -> None:
        cluster = self._cluster
        news: list[messages.News] = []
        if self._announced != (current := (cluster.spec, len(cluster.secrets.known))):
            self._announced = current
            news.append(self._launched())
        news.append(messages.Update(framing.encode(entries), cluster.state.now, cluster.pause_id))
        for peer in self._visitors:
            for message in news:
                self.send(peer, message)

    def _launched(self) -> messages.Launched:
        return messages.Launched(encode_spec(self._cluster.spec), self._cluster.secrets.known)

    def _welcome(self, peer: bytes, visitor: Visitor) -> str | None:
        """Returns who else drives the run."""
        if visitor.run != self._run_id:
            raise NbdistError("Another run listens at its address.")
        if visitor.version != __version__:
            raise NbdistError(
                f"The run has nbdist {__version__}, and this is {visitor.version}: use the same."
            )
        history = io.BytesIO()
        self._cluster.recorder.save(history)
        self.send(peer, self._launched())
        self.send(peer, messages.History(history.getvalue()))
        self._visitors[peer] = visitor
        return self._other_driver(peer)

    def _forget(self, peer: bytes) -> None:
        self._visitors.pop(peer, None)
        if peer == self._driver:
            self._driver = None

    def _other_driver(self, peer: bytes) -> str | None:
        """`nbdist stop` drives nothing, and may always end the run."""
        if not self._visitors[peer].drives:
            return None
        if self._driver in (None, peer):
            self._driver = peer
            return None
        return self._visitors[self._driver].who

    # A thread for each call

    def _answer(self, peer: bytes, call: Call) -> None:
        value = problem = None
        try:
            value = self._call(peer, call)
        except NbdistError as error:
            problem = str(error)
        except Exception as error:
            problem = describe_bug(f"{call.name} failed", error)
        with self._cluster.lock:
            if isinstance(value, Request):
                value = value.sent()
            self._update([])
            self.send(peer, messages.Returned(call.id, value, problem))
            if call.name in _ENDING and problem is None:
                self._ended_by = peer
            self._cluster.lock.notify_all()

    def _call(self, peer: bytes, call: Call) -> Any:
        cluster, arguments = self._cluster, dict(call.arguments)
        with cluster.lock:
            if call.name == "hello":
                return self._welcome(peer, msgspec.convert(arguments, Visitor))
            if call.name == "goodbye":
                self._forget(peer)
                return None
            if peer not in self._visitors or call.name not in (*_LOOKING, *_DRIVING):
                raise NbdistError(f"The run does not take the call {call.name!r}.")
            if call.name in _DRIVING and (other := self._other_driver(peer)):
                raise NbdistError(messages.driven_by(other))
        if call.name == "recording":
            file = io.BytesIO()
            cluster.write_recording(file)
            return file.getvalue()
        if arguments.get("spec"):
            arguments["spec"] = decode_spec(arguments["spec"])
        if arguments.pop("progress", False):
            arguments["progress"] = lambda request: self.send(
                peer, messages.Progressed(call.id, request.sent())
            )
        return getattr(cluster, call.name)(**arguments)
