import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

import nbdist

JOBS = Path(__file__).with_name("jobs.py")
DEADLINE = 120

on_the_cpu = pytest.mark.parametrize("device", ["cpu"], indirect=True)


def until(condition):
    deadline = time.monotonic() + DEADLINE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result


def kill_all(parent):
    family = [parent]
    with contextlib.suppress(psutil.Error):
        family += parent.children(recursive=True)
    for process in family:
        with contextlib.suppress(psutil.Error):
            process.kill()


@contextlib.contextmanager
def started(command, device="cpu", **variables):
    """Every thread of its ranks blocks SIGUSR1, so that the one that waits for it gets it."""
    env = {**os.environ, "OMP_NUM_THREADS": "1", "TORCH_FR_BUFFER_SIZE": "2000", **variables}
    if device == "cpu":
        env["CUDA_VISIBLE_DEVICES"] = ""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    process = psutil.Popen(list(map(str, command)), env=env, stdin=subprocess.PIPE, text=True)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    with process:
        try:
            yield process
        finally:
            kill_all(process)


class Job:
    def __init__(self, folder, size):
        self.folder = folder
        files = [folder / f"pid{rank}" for rank in range(size)]
        until(lambda: all(file.exists() and file.read_text().endswith("\n") for file in files))
        self.pids = [int(file.read_text()) for file in files]
        self.parent = psutil.Process(self.pids[0]).parent()

    def hang(self):
        """The first verdict after the ranks have come to their fault."""
        verdicts = iter(lambda: nbdist.inspect_job(self.pids[0], seconds=1), None)
        return until(lambda: (verdict := next(verdicts)).outcome != "ok" and verdict)

    def dumps(self):
        for pid in self.pids:
            os.kill(pid, signal.SIGUSR1)
        ranks = range(len(self.pids))
        until(lambda: all((self.folder / f"dumped{rank}").exists() for rank in ranks))
        return [self.folder / f"trace_{rank}" for rank in ranks]


class Forks:
    """The process that jobs.py's jobs are forked from."""

    def __init__(self, process, folder):
        self.pid, self._process, self._folder = process.pid, process, folder

    @contextlib.contextmanager
    def job(self, name, size=2):
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        os.write(self._process.stdin.fileno(), f"{name} {folder} {size}\n".encode())
        job = Job(folder, size)
        try:
            yield job
        finally:
            kill_all(job.parent)


@pytest.fixture(scope="package")
def forks(device, tmp_path_factory):
    with started([sys.executable, JOBS], device) as process:
        yield Forks(process, tmp_path_factory.mktemp("jobs"))
