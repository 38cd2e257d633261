"""One real torchrun that runs script after script."""

import contextlib
import json
import os
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.support import TORCHRUN

WORKER = Path(__file__).with_name("worker.py")
START_DEADLINE = 240


class Torchrun:
    def __init__(self, links):
        self._links = links

    @contextlib.contextmanager
    def running(self, *command):
        """Gives a list, which has the ranks' exit statuses after the block."""
        statuses = []
        for link in self._links:
            print(json.dumps(list(map(str, command))), file=link, flush=True)
        try:
            yield statuses
        finally:
            statuses += [int(link.readline()) for link in self._links]


@contextlib.contextmanager
def torchrun_on(device):
    env = dict(os.environ)
    if device == "cpu":
        env["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as door:
        door.bind(f"{folder}/door")
        door.listen()
        door.settimeout(START_DEADLINE)
        with subprocess.Popen([*TORCHRUN, WORKER, door.getsockname()], env=env) as launcher:
            try:
                with door.accept()[0] as first, door.accept()[0] as second:
                    yield Torchrun([first.makefile("rw"), second.makefile("rw")])
            finally:
                launcher.terminate()
