"""The namespaces that all ranks of one rerun join. A child makes them, and the node holds them."""

import contextlib
import os
import signal
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from nbdist.machine import namespaces as ns
from nbdist.node.sandbox.layer import Layer
from nbdist.node.sandbox.mounts import ROOT, Tree

BUILD_DEADLINE = 20.0  # a network file system that has gone away blocks for good

_MAP_IDS, _BUILT = b"map", b"built"


class NoOverlay(Exception):
    """The message says why."""


class Overlay:
    def __init__(self, layer: Layer, named: Sequence[Path], real: Sequence[Path]) -> None:
        self._fds: list[int] = []
        try:
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with ours, theirs:
                if (pid := os.fork()) == 0:
                    ours.close()
                    _build(theirs, layer, named, real)
                theirs.close()
                try:
                    self._hold(pid, ours)
                finally:
                    os.kill(pid, signal.SIGKILL)  # the node reaps it with its other children
        except OSError as error:
            self.close()
            raise NoOverlay(error.strerror or str(error)) from None

    def _hold(self, pid: int, child: socket.socket) -> None:
        child.settimeout(BUILD_DEADLINE)
        kinds = ["mnt"]
        if (answer := child.recv(4096)) == _MAP_IDS:
            ns.map_ids(pid)
            child.send(_MAP_IDS)
            kinds, answer = ["user", "mnt"], child.recv(4096)
        if answer != _BUILT:
            raise NoOverlay(answer.decode(errors="replace") or "the process that mounts it died")
        for kind in kinds:
            self._fds.append(os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY))

    @property
    def namespaces(self) -> tuple[str, ...]:
        return tuple(f"/proc/{os.getpid()}/fd/{fd}" for fd in self._fds)

    def close(self) -> None:
        while self._fds:
            os.close(self._fds.pop())


def _build(
    node: socket.socket, layer: Layer, named: Sequence[Path], real: Sequence[Path]
) -> NoReturn:
    try:
        try:
            ns.unshare(ns.NEW_MOUNTS)  # root keeps its privileges this way
        except PermissionError:
            ns.unshare(ns.NEW_USERS | ns.NEW_MOUNTS)
            node.send(_MAP_IDS)
            node.recv(4096)
        if os.geteuid() != 0:
            layer.adopt(named)
        root = layer.upper(ROOT).stat()
        Tree(layer, named, real).build()
        ns.join(["/proc/self/ns/mnt"])
        if not os.path.samestat(root, ROOT.stat()):
            raise NoOverlay("the root folder cannot be replaced")
        node.send(_BUILT)
        node.recv(4096)
    except Exception as error:
        with contextlib.suppress(OSError):
            node.send(os.fsencode(getattr(error, "strerror", None) or str(error)))
    finally:
        os._exit(0)
