"""Nodes that one line has started on each machine. Only this machine's own is left to start."""

import subprocess
import sys

from nbdist.launching.engines.base import Engine
from nbdist.machine.addresses import Endpoint

_BOOT = "from nbdist.node.joining import beside_the_run; beside_the_run()"


class SameLineEngine(Engine):
    def __init__(self, address: Endpoint, index: int | None, output: int) -> None:
        words = [sys.executable, "-c", _BOOT, str(address)]
        if index is not None:
            words.append(str(index))
        self._node = subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=output, start_new_session=True
        )

    @property
    def node_pid(self) -> int | None:
        return self._node.pid if self._node.poll() is None else None

    def stop(self) -> None:
        try:
            self._node.wait(1.0)  # it has been told to quit, if it had joined
        except subprocess.TimeoutExpired:
            self._node.terminate()
            self._node.wait()
