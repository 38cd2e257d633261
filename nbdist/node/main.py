"""The node's entry points, and its end: nothing that it started outlives it."""

import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import zmq

from nbdist.common.log import log_bug
from nbdist.node.job import JobNode
from nbdist.node.loop import ABANDONED, Abandoned, NodeLoop

PARENT_POLL = 0.5


def main() -> NoReturn:
    """As the kernel's child. The arguments are its address, a folder to use up, and its pid.

    A fourth one says that the run is unattended.
    """
    address, folder, parent = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    kernel = zmq.Context().socket(zmq.DEALER)
    kernel.setsockopt(zmq.SNDHWM, 8)  # a flood of output then waits in the rank's pipe
    kernel.setsockopt(zmq.IDENTITY, b"node0")
    kernel.connect(address)
    node = JobNode(kernel, folder)
    if sys.argv[4:]:
        node.run_unattended(1, 2)
    arguments = [parent, ABANDONED if node.unattended else signal.SIGTERM]
    follower = threading.Thread(target=_follow, args=arguments, name="nbdist-parent", daemon=True)
    live(node, folder, follower.start)
    os._exit(0)


def live(node: NodeLoop[Any], folder: Path, begin: Callable[[], None]) -> str | None:
    """Serve, and clean up however that ends. Returns how, unless the kernel said to quit."""
    endings = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
    ending = received = None
    try:
        for number in endings:
            if signal.getsignal(number) != signal.SIG_IGN or number == signal.SIGTERM:  # nohup
                signal.signal(number, _leave)
        signal.signal(ABANDONED, _abandon)
        begin()
        node.serve()
    except SystemExit as signalled:
        ending = f"it was ended by {signalled.code}"
        received = signal.Signals[str(signalled.code)]
    except Exception as error:
        if not isinstance(error, Abandoned):
            sys.excepthook(*sys.exc_info())
            ending = f"it failed with {error!r}. {log_bug('The node failed', error)}".rstrip(".")
        if node.unattended:
            _finish_alone(node, folder)
    for number in endings:
        signal.signal(number, signal.SIG_IGN)
    try:
        if received is not None:
            node.pass_signal_on(received)
    finally:
        node.clean_up()
        shutil.rmtree(folder, ignore_errors=True)
    return ending


def _finish_alone(node: NodeLoop[Any], folder: Path) -> NoReturn:
    for number in (ABANDONED, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    try:
        status = node.go_on_alone()
    finally:
        node.clean_up()
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(status)


def _abandon(*_: object) -> NoReturn:
    raise Abandoned


def _leave(number: int, _: object) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.exit(signal.Signals(number).name)


def _follow(parent: int, number: int) -> None:
    while os.getppid() == parent:
        time.sleep(PARENT_POLL)
    signal.pthread_kill(threading.main_thread().ident or 0, number)
