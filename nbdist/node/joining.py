"""Entry points of the nodes that join a notebook over the network."""

import os
import socket
import sys
import tempfile
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from nbdist.errors import NbdistError
from nbdist.machine.addresses import Endpoint, parse_endpoint
from nbdist.node.attached import AttachNode, refuse_all
from nbdist.node.loop import ABANDONED, NodeLoop
from nbdist.node.main import live
from nbdist.node.remote import RemoteNode
from nbdist.node.uplink import Uplink
from nbdist.protocol import framing
from nbdist.protocol.nodes import Hello, NodeExiting

PATIENCE = 120.0  # seconds without the notebook, after which a node ends its ranks and itself
WATCHERS_PATIENCE = 15.0  # it ends nothing, and a paused job should not wait for long


def launch_ranks(
    address: Endpoint,
    index: int | None,
    patience: float,
    spare_output: tuple[int, int] | None = None,
) -> NoReturn:
    """Exits with 0 when the notebook stops the launch, 2 if it refuses the node, else 1.

    With `spare_output`, the run is unattended.
    """
    uplink = Uplink(address, Hello(socket.gethostname(), os.getpid(), index), patience)
    folder = Path(tempfile.mkdtemp(prefix="nbdist-"))
    node = RemoteNode(uplink.socket, folder, address)
    if spare_output is None:
        _say(f"joining the notebook at {address}; without it for {patience:g} s, this node ends.")
    else:
        node.run_unattended(*spare_output)
        uplink.when_gone = ABANDONED
    ending = _serve(node, folder, uplink)
    if ending or not node.unattended:
        _say(ending or "The notebook has stopped the launch.")
    if uplink.refused:
        os._exit(2)
    os._exit(0 if ending is None else 1)


def beside_the_run() -> NoReturn:
    """On the machine that keeps an unattended run. The arguments are its address and an index."""
    index = int(sys.argv[2]) if sys.argv[2:] else None
    launch_ranks(parse_endpoint(sys.argv[1]), index, PATIENCE, spare_output=(1, 2))


def watch_processes() -> NoReturn:
    """The arguments are the notebook's address, and the listener to which processes attach."""
    listener = socket.socket(fileno=int(sys.argv[2]))
    try:
        hello = Hello(socket.gethostname(), os.getpid(), attaching=True)
        uplink = Uplink(parse_endpoint(sys.argv[1]), hello, WATCHERS_PATIENCE)
    except NbdistError as error:
        refuse_all(listener, [], str(error))
        os._exit(2)
    folder = Path(tempfile.mkdtemp(prefix="nbdist-"))
    watcher = AttachNode(uplink.socket, folder, listener, lambda: uplink.ending)
    _serve(watcher, folder, uplink)
    os._exit(0)


def _serve(node: NodeLoop[Any], folder: Path, uplink: Uplink) -> str | None:
    ending = live(node, folder, uplink.start)
    exiting = msgspec.Raw(framing.encode(NodeExiting(ending or "it was told to quit")))
    uplink.close(framing.encode([framing.Report(0, None, exiting)]))
    return uplink.ending or (ending and f"This node leaves: {ending}.")


def _say(text: str) -> None:
    print(f"nbdist: {text}", file=sys.stderr, flush=True)
