import os
import re
import subprocess
import sys
from functools import cache

import pytest
from filelock import FileLock

from tests.unit.diagnose.logs.samples import SCRIPT


@pytest.fixture(scope="session")
def real_log(tmp_path_factory):
    """The whole output of the script under plain torchrun, made once for all xdist workers."""
    folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        folder = folder.parent

    @cache
    def run(fault):
        path = folder / f"torchrun-{fault}.log"
        with FileLock(f"{path}.lock"):
            if not path.exists():
                path.write_bytes(_torchrun(fault, folder))
        return _as_anywhere(path.read_text())

    return run


def _as_anywhere(log):
    """The lengths of paths, pids and ports decide where a line wraps, so they must not vary."""
    places = {sys.prefix: "/opt/venv", sys.base_prefix: "/usr", str(SCRIPT.parent): "/srv/job"}
    for here, anywhere in places.items():
        log = log.replace(f"{here}/", f"{anywhere}/")
    numbers = {}
    return re.sub(
        r"(process |pid: |PID |\.\d{6} |\d\]:)(\d+)",
        lambda match: match[1] + numbers.setdefault(match[2], str(41000 + len(numbers))),
        log,
    )


def _torchrun(fault, folder):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return subprocess.run(
        [*launcher, *loopback, SCRIPT, fault],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        cwd=folder,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
    ).stdout
