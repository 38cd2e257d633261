"""The socket on which the kernel listens to the network, and its authentication."""

import hmac
import ipaddress
import socket

import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from nbdist.errors import NbdistError
from nbdist.machine.addresses import Endpoint
from nbdist.machine.keys import load_keys
from nbdist.protocol.wire import MAX_FRAME

_REFUSALS = zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH


class SecureListener:
    def __init__(self, router: "zmq.Socket[bytes]", endpoint: Endpoint) -> None:
        keys = load_keys(create=True)
        self._node_key = z85.decode(keys.node.public)
        # CURVE by itself admits any client, so the authenticator is there before the port is.
        self.authenticator: zmq.Socket[bytes] = router.context.socket(zmq.REP)
        self.authenticator.bind("inproc://zeromq.zap.01")
        router.curve_secretkey, router.curve_publickey = keys.notebook.secret, keys.notebook.public
        router.curve_server, router.zap_domain = True, b"nbdist"
        router.maxmsgsize, router.backlog = MAX_FRAME, 4096
        self.monitor = router.get_monitor_socket(_REFUSALS | zmq.EVENT_DISCONNECTED)
        self.address = _bind(router, endpoint)

    def authenticate(self) -> None:
        version, request, _domain, _peer, _identity, mechanism, *key = (
            self.authenticator.recv_multipart()
        )
        known = mechanism == b"CURVE" and hmac.compare_digest(b"".join(key), self._node_key)
        if known:
            status = [b"200", b"OK"]
        else:
            status = [b"400", b"wrong key"]
        self.authenticator.send_multipart([version, request, *status, b"", b""])

    def refused_someone(self) -> bool:
        """Read what the monitor has to say. Otherwise, a connection has closed."""
        return bool(recv_monitor_message(self.monitor)["event"] & _REFUSALS)


def expect_heartbeats(link: "zmq.Socket[bytes]") -> None:
    """ZeroMQ's own thread sends them, so only a dead machine or a cut network misses one."""
    link.heartbeat_ivl, link.heartbeat_timeout = 2000, 20_000


def _bind(router: "zmq.Socket[bytes]", endpoint: Endpoint) -> Endpoint:
    """Returns the address as nodes are to write it."""
    number = endpoint.resolved()
    router.ipv6 = ":" in number.host
    try:
        router.bind(f"tcp://{number}")
    except zmq.ZMQError as error:
        if error.errno == zmq.EADDRINUSE:
            way_out = "another port"
        else:
            way_out = "an address of this machine"
        asked = endpoint if endpoint.port else endpoint.host
        raise NbdistError(
            f"nbdist cannot listen on {asked} ({zmq.strerror(error.errno or 0)}): "
            f"give --listen {way_out}."
        ) from None
    port = int(router.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
    everywhere = ipaddress.ip_address(number.host).is_unspecified
    if everywhere:
        return Endpoint(socket.gethostname(), port)
    return Endpoint(number.host, port)
