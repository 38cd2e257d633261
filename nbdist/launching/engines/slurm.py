"""Nodes that srun starts: a step of the notebook's allocation, or a job of their own."""

import contextlib
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

from nbdist.errors import NbdistError
from nbdist.launching.engines.base import Engine
from nbdist.launching.inherited import terminal_environment
from nbdist.launching.spec import Remote
from nbdist.machine.addresses import Endpoint
from nbdist.machine.keys import KEY_VARIABLE, key_file
from nbdist.protocol.run_events import NodeEnded

STOP_DEADLINE = 15.0
QUEUE_POLL = 10.0  # a cluster's controller is shared by everyone

# These describe the tasks of the notebook's allocation or step. srun would take them for requests,
# and give a node one task's share of its machine.
_OF_THE_NOTEBOOKS_TASKS = re.compile(r"S(LURM|RUN)_(NTASKS_PER_|[A-Z]+_PER_TASK|[A-Z]+_BIND)")
_ASKS_FOR_GPUS = re.compile(r"-G|--gpus|--gres(=|$)|--tres-per")
_GPUS_ON_A_MACHINE = re.compile(r" GRES=\S*?\bgpu:(?:[\w.-]+:)?(\d+)\(IDX")
_QUEUED = re.compile(r"job (\d+) queued and waiting|[Jj]ob (\d+) step creation (?:temp|still)")
_GRANTED = re.compile(r"has been allocated resources|Step created")
_CANCELLED = re.compile(
    r"\*\*\* (JOB|STEP) ([\w.]+) ON \S+ CANCELLED AT \S+(?: DUE TO (.+?))? \*", re.IGNORECASE
)


class SlurmEngine(Engine):
    def __init__(self, address: Endpoint, remote: Remote, folder: Path) -> None:
        env = terminal_environment() | {KEY_VARIABLE: str(key_file())}
        env = {k: value for k, value in env.items() if not _OF_THE_NOTEBOOKS_TASKS.match(k)}
        self._log = folder / "srun.log"
        try:
            with self._log.open("wb") as log:
                self._srun = subprocess.Popen(
                    srun_line(address, remote),
                    env=env,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,  # Jupyter interrupts the kernel's whole process group
                )
        except OSError as error:
            raise NbdistError(f"srun cannot be run ({error.strerror}): check PATH.") from None
        self._said = ""
        self._reason = ""
        self._asking: threading.Thread | None = None
        self._stopped = threading.Event()

    def queue(self) -> str | None:
        said = self._read()
        queued = _QUEUED.search(said)
        if not queued or _GRANTED.search(said) or self._srun.poll() is not None:
            return None
        if queued[2]:
            return f"Slurm waits for other steps of job {queued[2]} to free their resources"
        if self._asking is None:
            self._asking = threading.Thread(target=self._ask_why, args=[queued[1]], daemon=True)
            self._asking.start()
        if self._reason:
            return f"Slurm has queued job {queued[1]} ({self._reason})"
        return f"Slurm has queued job {queued[1]}"

    def _ask_why(self, job: str) -> None:
        question = ["squeue", "--noheader", "--jobs", job, "--format", "%r"]
        while not _GRANTED.search(self._said) and self._srun.poll() is None:
            with contextlib.suppress(OSError, subprocess.SubprocessError):
                answer = subprocess.run(question, capture_output=True, text=True, timeout=30)
                self._reason = answer.stdout.strip().replace("None", "")
            if self._stopped.wait(QUEUE_POLL):
                return

    def failure(self) -> NodeEnded | None:
        code = self._srun.poll()
        return explain_ending(self._read(), code)

    def _read(self) -> str:
        with contextlib.suppress(OSError), self._log.open(errors="replace") as log:
            log.seek(max(0, self._log.stat().st_size - 2**16))
            self._said = log.read()
        return self._said

    def stop(self) -> None:
        """On SIGTERM srun cancels its own step or request, and leaves an outer allocation alone."""
        self._stopped.set()
        if self.queue() is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._srun.wait(1.0)  # nodes that announced their exit need a moment
        self._srun.terminate()
        try:
            self._srun.wait(STOP_DEADLINE)
        except subprocess.TimeoutExpired:
            self._srun.kill()
            self._srun.wait()


def srun_line(address: Endpoint, remote: Remote) -> list[str]:
    """One task on each machine, which outlives the others. The user's options win."""
    ours = [f"--nodes={remote.machines}", f"--ntasks={remote.machines}", "--ntasks-per-node=1"]
    ours += ["--kill-on-bad-exit=0", "--wait=0", "--job-name=nbdist"]
    if "SLURM_JOB_ID" in os.environ:
        ours.append("--overlap")  # the notebook's own step may hold the whole allocation
        if not any(map(_ASKS_FOR_GPUS.match, remote.srun)):
            ours += _all_gpus_of(os.environ["SLURM_JOB_ID"])
    return ["srun", *ours, *remote.srun, sys.executable, "-m", "nbdist", "node", str(address)]


def _all_gpus_of(job: str) -> list[str]:
    """A step that asks for no GPUs gets its job's --gpus-per-task, whatever the variables say."""
    question = ["scontrol", "--details", "show", "job", job]
    try:
        answer = subprocess.run(question, capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return []  # srun will say what is wrong
    on_each_machine = [int(count) for count in _GPUS_ON_A_MACHINE.findall(answer)]
    if on_each_machine and re.search(r"TresPerTask=\S*gpu", answer):
        return [f"--gpus-per-node={min(on_each_machine)}"]
    return []


def explain_ending(said: str, code: int | None) -> NodeEnded | None:
    """From srun's output and its exit status, if it has one yet."""
    if cancelled := _CANCELLED.search(said):
        what, why = f"{cancelled[1].lower()} {cancelled[2]}", (cancelled[3] or "").lower()
        if why == "time limit":
            return NodeEnded("time limit", f"Slurm ended {what} at its time limit.")
        due = ""
        if why:
            due = f" due to {why.partition(',')[0]}"
        return NodeEnded("cancelled", f"Slurm cancelled {what}{due}.")
    if code is None:
        return None
    last_lines = " ".join(list(dict.fromkeys(said.strip().splitlines()))[-4:])[-1000:]
    if last_lines:
        reason = f": {last_lines}"
    else:
        reason = "."
    return NodeEnded("exited", f"srun has exited with status {code}{reason}")
