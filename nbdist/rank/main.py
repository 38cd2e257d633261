"""The entry points of the processes that a node starts: a cold rank, and the template."""

import functools
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable

import msgspec

from nbdist.machine.lifetime import die_with_parent
from nbdist.protocol import framing
from nbdist.protocol.commands import Assignment
from nbdist.rank.core.leaving import SpareOutput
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
    on_disconnect: Callable[[], None] = _die
    if assignment.spare_output is None:
        die_with_parent()
    else:
        on_disconnect = functools.partial(_go_on, runtime, SpareOutput(assignment.spare_output))
    os.environ.update(assignment.plan.env)
    assignment = msgspec.structs.replace(assignment, store_fd=store_fd)
    runtime.attach(Link(stream), assignment, on_disconnect)
    runtime.run_script()


def _go_on(runtime: Runtime, output: SpareOutput) -> None:
    """The node of an unattended run is gone."""
    output.take_over()
    runtime.leave()


def _die() -> None:
    """The node is gone. Take the DataLoader's workers along."""
    os.killpg(0, signal.SIGKILL)
