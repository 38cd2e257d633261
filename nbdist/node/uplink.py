"""A node's encrypted connection to a notebook on another machine."""

import contextlib
import signal
import threading
import time
import uuid

import msgspec
import zmq
from zmq.utils.monitor import recv_monitor_message

from nbdist.common.units import duration
from nbdist.machine.addresses import Endpoint
from nbdist.machine.keys import load_keys
from nbdist.protocol import framing, wire
from nbdist.protocol.nodes import Hello
from nbdist.protocol.version import __version__

MOST_BACKLOG = 8 * 2**20  # beyond it, a flood of output waits in the ranks' pipes
HANDSHAKE_TRIES = 3
CLOSE_DEADLINE = 2.0

_HANDSHAKE_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)


class Uplink:
    """It has a thread of its own, so that a busy node is not taken for a lost one.

    When the notebook is gone or refuses the node, it sets `ending` and ends the main thread.
    """

    def __init__(self, address: Endpoint, hello: Hello, patience: float) -> None:
        keys, number = load_keys(), address.resolved()
        self.ending: str | None = None
        self.refused = False
        self.when_gone: int = signal.SIGTERM  # for the main thread
        self.index: int | None = None  # known once the notebook has welcomed the node
        self._address, self._key_file = address, keys.file
        self._hello, self._patience = msgspec.structs.replace(hello, dialled=number.host), patience
        self._line = wire.Wire()
        self._owes_hello = False
        self._failed_handshakes = 0
        self._silent = 0.0
        self._context = zmq.Context()
        self.socket, self._inner = (self._context.socket(zmq.PAIR) for _ in range(2))
        self.socket.sndhwm = self._inner.rcvhwm = 0 if hello.attaching else 8
        self.socket.rcvhwm = self._inner.sndhwm = 0
        self._inner.bind("inproc://uplink")
        self.socket.connect("inproc://uplink")
        dealer = self._dealer = self._context.socket(zmq.DEALER)
        keys.secure_client(dealer)
        dealer.identity, dealer.ipv6 = uuid.uuid4().hex.encode(), ":" in number.host
        dealer.sndhwm, dealer.immediate, dealer.maxmsgsize = 0, True, wire.MAX_FRAME
        dealer.reconnect_ivl_max, dealer.connect_timeout = 1000, 5000
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_CLOSED | _HANDSHAKE_FAILED
        self._monitor = dealer.get_monitor_socket(events)
        dealer.connect(f"tcp://{number}")
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="nbdist-uplink", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self, last_message: bytes) -> None:
        """Call on the thread that uses `socket`."""
        self._last_message = last_message
        self._closing.set()
        self._thread.join(CLOSE_DEADLINE + 1)

    def _run(self) -> None:
        beaten = time.monotonic()
        while not self._closing.is_set():
            self._relay()
            if (elapsed := time.monotonic() - beaten) >= wire.BEAT:
                beaten += elapsed
                self._beat(min(elapsed, 2 * wire.BEAT))  # the job may have been suspended
        while self._inner.poll(0):
            self._send(self._line.wrap(self._inner.recv()))
        self._send(self._line.wrap(self._last_message))
        if self.ending:
            linger_ms = 0
        else:
            linger_ms = int(CLOSE_DEADLINE * 1000)
        self._context.destroy(linger=linger_ms)

    def _relay(self) -> None:
        room = self.index is not None and self._line.backlog < MOST_BACKLOG
        sources = [self._dealer, self._monitor]
        if room:
            sources.append(self._inner)
        watched = [(source, zmq.POLLIN) for source in sources]
        if self._owes_hello:
            timeout_ms = 10
        else:
            timeout_ms = 200
        ready = dict(zmq.zmq_poll(watched, timeout_ms))
        if self._monitor in ready:
            self._notice(recv_monitor_message(self._monitor)["event"])
        if self._owes_hello:
            hello = msgspec.structs.replace(self._hello, returning=self.index is not None)
            self._owes_hello = not self._send(
                [wire.HELLO, __version__.encode(), framing.encode(hello)]
            )
        if self._dealer in ready:
            with contextlib.suppress(zmq.Again, wire.Malformed):
                self._hear(self._dealer.recv_multipart(zmq.NOBLOCK))
        if self._inner in ready:
            self._send(self._line.wrap(self._inner.recv()))

    def _send(self, frames: list[bytes]) -> bool:
        """What finds no connection is sent again after the next welcome."""
        try:
            self._dealer.send_multipart(frames, zmq.NOBLOCK)
        except zmq.Again:
            return False
        return True

    def _notice(self, event: int) -> None:
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._owes_hello = True
        elif event == zmq.EVENT_CLOSED:
            if self._hello.attaching:  # its processes are not to wait for a port that is shut
                self._end(f"No notebook listens at {self._address}; run %dist_attach first.")
        elif self.index is None:
            self._failed_handshakes += 1
            if event != zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL or (
                self._failed_handshakes >= HANDSHAKE_TRIES
            ):
                self._end(
                    f"{self._address} does not accept the key {self._key_file}: copy the "
                    "notebook's key there, and check the address.",
                    refused=True,
                )

    def _hear(self, frames: list[bytes]) -> None:
        self._silent = 0.0
        if frames[0] == wire.REFUSED:
            why = b"".join(frames[1:]).decode(errors="replace")
            self._end(f"The notebook at {self._address} refused this node: {why}.", refused=True)
        elif frames[0] == wire.WELCOME:
            self.index = int(frames[1])
            for message in self._line.again():
                self._send(message)
        elif body := self._line.unwrap(frames):
            self._inner.send(body)

    def _beat(self, elapsed: float) -> None:
        if self.index is not None:
            self._send(self._line.beat())
        self._silent += elapsed
        if self._silent > self._patience:
            if self.index is None:
                what = "did not answer in"
            else:
                what = "has been gone for"
            self._end(f"The notebook at {self._address} {what} {duration(self._patience)}.")

    def _end(self, why: str, *, refused: bool = False) -> None:
        if self.ending is None:
            self.ending, self.refused = why, refused
            number = signal.SIGTERM if self.index is None else self.when_gone
            signal.pthread_kill(threading.main_thread().ident or 0, number)
