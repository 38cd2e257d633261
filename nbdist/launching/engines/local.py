"""A single node, as a child of this process."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from nbdist.launching.engines.base import Engine
from nbdist.protocol.run_events import NodeEnded

STOP_DEADLINE = 15.0

_BOOT = (
    "import sys; sys.path[:] = filter(None, sys.path); from nbdist.node.main import main; main()"
)


class LocalEngine(Engine):
    def __init__(self, address: str, folder: Path, output: int | None = None) -> None:
        """With `output`, the run is unattended, and the node may have to print there itself."""
        self._log = folder / "node.log"
        words = [sys.executable, "-c", _BOOT, address, str(folder), str(os.getpid())]
        with self._log.open("wb") as log:
            stdout = stderr = log.fileno()
            if output is not None:
                words.append("unattended")
                stdout, stderr = output, 2
            self._node = subprocess.Popen(
                words,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,  # Jupyter interrupts the kernel's whole process group
            )
        self._log_reader = self._log.open(errors="replace")  # the node removes the folder

    @property
    def node_pid(self) -> int | None:
        return self._node.pid if self._node.poll() is None else None

    @property
    def killed(self) -> bool:
        return (self._node.poll() or 0) < 0

    def failure(self) -> NodeEnded | None:
        if (code := self._node.poll()) is None:
            return None
        output = self._log_reader.read()[-2000:].strip()
        said = f": {output}" if output else "."
        if code < 0:
            return NodeEnded("signal", f"nbdist's node process was ended by signal {-code}{said}")
        return NodeEnded("exited", f"nbdist's node process has exited{said}")

    def stop(self) -> None:
        self._node.terminate()
        self._node.send_signal(signal.SIGCONT)
        try:
            self._node.wait(STOP_DEADLINE)
        except subprocess.TimeoutExpired:
            self._node.kill()
            self._node.wait()
        self._log_reader.close()
