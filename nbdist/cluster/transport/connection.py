"""A notebook's connection to a detached or held run."""

from collections.abc import Callable

import zmq

from nbdist.cluster.transport.listener import expect_heartbeats
from nbdist.cluster.transport.socket_thread import SocketThread
from nbdist.common.log import log_bug
from nbdist.machine.addresses import Endpoint
from nbdist.machine.keys import load_keys
from nbdist.protocol import framing
from nbdist.protocol.reopening import News
from nbdist.protocol.wire import MAX_FRAME

CONNECT_TIMEOUT_MS = 5000


class Connection(SocketThread[None]):
    """It is not made again once it breaks. The last that `receive` gets is None."""

    def __init__(self, address: Endpoint, receive: Callable[[News | None], None]) -> None:
        keys, number = load_keys(), address.resolved()
        super().__init__(zmq.DEALER, "nbdist-connection")
        self._receive = receive
        dealer = self._socket
        keys.secure_client(dealer)
        dealer.ipv6, dealer.sndhwm, dealer.rcvhwm = ":" in number.host, 0, 0
        dealer.reconnect_ivl, dealer.connect_timeout = -1, CONNECT_TIMEOUT_MS
        dealer.handshake_ivl = CONNECT_TIMEOUT_MS
        dealer.linger = 0  # a connection that has broken would keep its unsent call for good
        expect_heartbeats(dealer)
        self._monitor = dealer.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED)
        self._poller.register(self._monitor, zmq.POLLIN)
        dealer.connect(f"tcp://{number}")

    def hang_up(self) -> None:
        self._post(None)

    def _run(self) -> None:
        try:
            super()._run()
        finally:
            self._release()
            self._receive(None)

    def _transmit(self, peer: None, body: bytes) -> None:
        piece = MAX_FRAME // 2  # encryption adds to each
        pieces = [body[start : start + piece] for start in range(0, len(body), piece)]
        try:
            self._socket.send_multipart(pieces, zmq.NOBLOCK)
        except zmq.Again:
            self.hang_up()

    def _attend(self, ready: dict[object, int]) -> None:
        while self._socket.poll(0):
            self._receive(framing.decode(self._socket.recv(), News))
        if self._monitor in ready:
            self.hang_up()

    def _failed(self, error: Exception) -> None:
        log_bug("nbdist could not handle a message from the run", error)
        self.hang_up()
