"""Finds this machine's node for a notebook, or starts it, and asks to be watched."""

import contextlib
import errno
import hashlib
import os
import socket
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec

from nbdist.errors import NbdistError
from nbdist.machine.addresses import Endpoint
from nbdist.machine.keys import key_file
from nbdist.machine.peers import peer_of
from nbdist.protocol import framing
from nbdist.protocol.commands import Assignment
from nbdist.protocol.events import Event
from nbdist.protocol.nodes import Admission, AttachRequested
from nbdist.protocol.version import __version__
from nbdist.rank.core.link import Link

ADMISSION_DEADLINE = 30.0
SEND_DEADLINE = 5

# The fork leaves the job no child of ours to wait for or to kill.
_BOOT = (
    "import os, sys; os.fork() and os._exit(0); sys.path[:] = sys.argv[3:]; "
    "from nbdist.node.joining import watch_processes; watch_processes()"
)


class AttachedLink(Link):
    """A node that has stopped reading is given up, rather than hold the job back."""

    def send(self, event: Event) -> None:
        data = framing.frame(event)
        with self._lock:
            try:
                self._stream.sendall(data, socket.MSG_NOSIGNAL)
            except OSError:
                with contextlib.suppress(OSError):
                    self._stream.shutdown(socket.SHUT_RDWR)


def ask_to_attach(notebook: Endpoint, who: AttachRequested) -> tuple[Link, Assignment]:
    if sys.platform != "linux":
        raise NbdistError("Attaching needs Linux.")
    try:
        stream = _connect(notebook)
        stream.settimeout(ADMISSION_DEADLINE)
        with contextlib.suppress(BrokenPipeError):  # it may have left its reason
            stream.sendall(framing.frame(who), socket.MSG_NOSIGNAL)
        answer = msgspec.msgpack.decode(framing.receive(stream), type=Admission)
    except (OSError, EOFError, msgspec.DecodeError) as error:
        raise NbdistError(f"The notebook at {notebook} did not answer ({error!r}).") from None
    if answer.assignment is None:
        stream.close()
        raise NbdistError(answer.refusal)
    stream.settimeout(None)
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", SEND_DEADLINE, 0))
    return AttachedLink(stream), answer.assignment


def _connect(notebook: Endpoint) -> socket.socket:
    """Whoever binds the name first starts the node, and the name goes when that does."""
    name, give_up = _door_name(notebook), time.monotonic() + ADMISSION_DEADLINE
    while time.monotonic() < give_up:
        stream = socket.socket(socket.AF_UNIX)
        with socket.socket(socket.AF_UNIX) as listener:
            try:
                listener.bind(name)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                if stream.connect_ex(name) == 0:
                    return _trusted(stream)
            else:
                listener.listen(1024)
                stream.connect(name)
                _start_node(notebook, listener)
                return stream
        stream.close()
        time.sleep(0.02)
    raise TimeoutError("no node could be started")


def _trusted(stream: socket.socket) -> socket.socket:
    if peer_of(stream)[1] != os.geteuid():
        stream.close()
        raise PermissionError("another user holds the name of this machine's node")
    return stream


def _door_name(notebook: Endpoint) -> bytes:
    """Processes share a node only if it can see their pids and files, and has their key."""
    pids = Path("/proc/self/ns/pid").stat().st_ino
    alike = (notebook, __version__, os.geteuid(), pids, tempfile.gettempdir(), key_file())
    return b"\0nbdist-" + hashlib.sha256(ascii(alike).encode()).hexdigest()[:32].encode()


def _start_node(notebook: Endpoint, listener: socket.socket) -> None:
    """It gets the path on which this process found nbdist, less the script's own folder."""
    ours = str(Path(__file__).parents[3])
    path = [folder for folder in sys.path[1:] if folder] + [ours]
    subprocess.run(
        [sys.executable, "-I", "-c", _BOOT, str(notebook), str(listener.fileno()), *path],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        pass_fds=[listener.fileno()],
        start_new_session=True,
        check=False,
    )
