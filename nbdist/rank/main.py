"""The entry points of the processes that a node starts: a cold rank, and the template."""

import os
import signal
import socket
import sys
import threading

import msgspec

from nbdist.machine.lifetime import die_with_parent
from nbdist.protocol import framing
from nbdist.protocol.commands import Assignment
from nbdist.rank.core.link import Link
from nbdist.rank.core.runtime import Runtime
from nbdist.rank.start import confinement
from nbdist.rank.start.features import FEATURES
from nbdist.rank.start.preload import Preloader


def cold_rank() -> None:
    _become_rank(Runtime(FEATURES), *map(int, sys.argv[1:]))


def template() -> None:
    from nbdist.rank.start.fork_server import ForkServer

    die_with_parent()
    runtime = Runtime(FEATURES)
    source = ForkServer(socket.socket(fileno=int(sys.argv[1])))
    link, stdout, stderr, *store = source.serve()
    for fd, standard in ((stdout, 1), (stderr, 2)):
        os.dup2(fd, standard)
        os.close(fd)
    runtime.warm = True
    runtime.feature(Preloader).preloaded_roots = source.roots
    _become_rank(runtime, link, *store)


def _become_rank(runtime: Runtime, link_fd: int, store_fd: int | None = None) -> None:
    for fd in (link_fd, store_fd):
        if fd is not None:
            os.set_inheritable(fd, False)
    stream = socket.socket(fileno=link_fd)
    assignment = msgspec.msgpack.decode(framing.receive(stream), type=Assignment)
    if assignment.confinement is not None:
        try:
            confinement.enter(assignment.confinement)
        except OSError as error:
            Link(stream).send(confinement.refusal(error, warm=runtime.warm))
            die_with_parent()
            threading.Event().wait()  # the node is about to end this process
    die_with_parent()
    os.environ.update(assignment.plan.env)
    runtime.attach(Link(stream), msgspec.structs.replace(assignment, store_fd=store_fd), _die)
    runtime.run_script()


def _die() -> None:
    """The node is gone. Take the DataLoader's workers along."""
    os.killpg(0, signal.SIGKILL)
