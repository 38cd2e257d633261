"""The hub for nodes that come over the network: who they are, and whether they are still there."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import msgspec
import zmq

from nbdist.cluster.transport.hub import Arrival, Hub, arrivals_in
from nbdist.cluster.transport.listener import SecureListener
from nbdist.machine.addresses import Endpoint
from nbdist.protocol import wire
from nbdist.protocol.nodes import Hello, NodeExiting
from nbdist.protocol.version import __version__

SILENCE = 6.0  # seconds after which a node counts as lost
SECOND_LOOK = 0.05  # ZeroMQ forgets a peer only a moment after it reports the closing
MOST_AT_ONCE = 2000
REST_PER_NODE = 0.001  # between two reads, so that many nodes' messages are taken in batches
MOST_REST = 0.08


class Host(Protocol):
    """Told of comings and goings, on the hub's thread."""

    def came(self, node: int, hello: Hello) -> None: ...
    def went(self, node: int, reason: str) -> None: ...
    def returned(self, node: int) -> None: ...
    def refused(self, notice: str) -> None: ...


@dataclass
class Peer:
    identity: bytes
    index: int
    hello: Hello
    line: wire.Wire = field(default_factory=wire.Wire)
    silent: float = 0.0
    gone: bool = False


class NetworkHub(Hub):
    def __init__(
        self, receive: Callable[[list[Arrival]], None], host: Host, node_count: int | None
    ) -> None:
        """`node_count` is the number of nodes to expect, or None where processes attach."""
        super().__init__(receive)
        self._host, self._node_count = host, node_count
        self._peers: dict[bytes, Peer] = {}
        self._by_index: dict[int, Peer] = {}
        self._beaten = self._due = time.monotonic()

    def listen(self, endpoint: Endpoint) -> Endpoint:
        router = self._socket
        router.sndhwm, router.router_mandatory, router.router_handover = 0, True, True
        self._listener = SecureListener(router, endpoint)
        self._poller.register(self._listener.authenticator, zmq.POLLIN)
        self._poller.register(self._listener.monitor, zmq.POLLIN)
        return self._listener.address

    def _transmit(self, node: int, body: bytes) -> None:
        if peer := self._by_index.get(node):
            self._say(peer, peer.line.wrap(body))

    def _say(self, peer: Peer, frames: list[bytes]) -> None:
        if not self._put(peer.identity, frames):
            self._lose(peer, "its connection closed")

    def _put(self, identity: bytes, frames: list[bytes]) -> bool:
        try:
            self._socket.send_multipart([identity, *frames], zmq.NOBLOCK)
        except zmq.ZMQError:
            return False
        return True

    def _lose(self, peer: Peer, reason: str) -> None:
        if not peer.gone:
            peer.gone = True
            self._host.went(peer.index, reason)

    def _attend(self, ready: dict[object, int]) -> None:
        if self._listener.authenticator in ready:
            self._listener.authenticate()
        if self._listener.monitor in ready:
            if self._listener.refused_someone():
                self._host.refused("A connection was refused: it has another key, or none.")
            else:
                self._due = min(self._due, time.monotonic() + SECOND_LOOK)
        if self._socket in ready:
            arrivals = self._read()
        else:
            arrivals = []
        self._receive(arrivals)
        for node, _, _, event in arrivals:
            if isinstance(event, NodeExiting) and (peer := self._by_index.pop(node, None)):
                self._lose(peer, event.reason)
                del self._peers[peer.identity]
        if time.monotonic() >= self._due:
            self._beat()
        if arrivals and len(self._by_index) > 8:
            time.sleep(min(MOST_REST, REST_PER_NODE * len(self._by_index)))

    def _beat(self) -> None:
        """Time for which the kernel itself stood still does not count as a node's silence."""
        now = time.monotonic()
        listened = min(now - self._beaten, 2 * wire.BEAT)
        self._beaten, self._due = now, now + wire.BEAT
        for peer in self._by_index.values():
            self._say(peer, peer.line.beat())
            peer.silent += listened
            if peer.silent > SILENCE:
                self._lose(peer, f"nothing has come from it for {SILENCE:.0f} s")

    def _read(self) -> list[Arrival]:
        arrivals: list[Arrival] = []
        for _ in range(MOST_AT_ONCE):
            try:
                identity, *frames = self._socket.recv_multipart(zmq.NOBLOCK)
            except zmq.Again:
                break
            try:
                arrivals += self._hear(identity, frames)
            except (wire.Malformed, msgspec.DecodeError, RecursionError, UnicodeError) as error:
                peer = self._peers.get(identity)
                if peer:
                    sender = f"node {peer.index}"
                else:
                    sender = "a connection that has not joined"
                self._host.refused(f"A message from {sender} was refused: {str(error)[:200]}.")
        return arrivals

    def _hear(self, identity: bytes, frames: list[bytes]) -> list[Arrival]:
        if frames[0] == wire.HELLO:
            self._greet(identity, frames)
            return []
        if (peer := self._peers.get(identity)) is None:
            self._put(identity, [wire.REFUSED, b"it is not one of this launch's nodes"])
            raise wire.Malformed("a node says hello first")
        peer.silent = 0.0
        body = peer.line.unwrap(frames)
        if peer.gone:
            peer.gone = False
            self._host.returned(peer.index)
        if peer.line.owed > wire.MAX_FRAME:
            self._put(identity, peer.line.beat())
        if not body:
            return []
        return arrivals_in(body, peer.index)

    def _greet(self, identity: bytes, frames: list[bytes]) -> None:
        if len(frames) != 3:
            raise wire.Malformed("it is not a hello")
        if (version := frames[1].decode(errors="replace")[:40]) != __version__:
            why = f"it has nbdist {version} and the notebook {__version__}, so install the same"
            return self._refuse(identity, "A node", why)
        hello = msgspec.msgpack.decode(frames[2], type=Hello)
        if identity not in self._peers:
            index = self._index_for(hello)
            if isinstance(index, str):
                return self._refuse(identity, f"A node on {hello.host}", index)
            if earlier := self._by_index.get(index):
                del self._peers[earlier.identity]
            self._peers[identity] = self._by_index[index] = Peer(identity, index, hello)
            self._host.came(index, hello)
        peer = self._peers[identity]
        for message in ([wire.WELCOME, b"%d" % peer.index], *peer.line.again()):
            self._put(identity, message)
        return None

    def _refuse(self, identity: bytes, who: str, why: str) -> None:
        self._put(identity, [wire.REFUSED, why.encode()])
        self._host.refused(f"{who} was refused: {why}.")

    def _index_for(self, hello: Hello) -> int | str:
        """The node's index, or why it has none."""
        if hello.returning:
            return "it belongs to an earlier launch, or another node has taken its place"
        if self._node_count is None:
            if not hello.attaching:
                return "the notebook waits for processes to attach, and launches nothing"
            return next(i for i in itertools.count(len(self._by_index)) if i not in self._by_index)
        if hello.attaching:
            return "the notebook has a launch of its own, so run %dist_attach there first"
        free = [
            i for i in range(self._node_count) if i not in self._by_index or self._by_index[i].gone
        ]
        if hello.index is None:
            if free:
                return free[0]
            return "every node of this launch has joined"
        if hello.index in free:
            return hello.index
        if hello.index in self._by_index:
            return f"node rank {hello.index} is taken by {self._by_index[hello.index].hello.host}"
        return f"its node rank is {hello.index}, but this launch has 0 to {self._node_count - 1}"
