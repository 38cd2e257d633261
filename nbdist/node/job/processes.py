"""Starts a job's command, and tells its processes from the node's other children."""

import contextlib
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec
import psutil

from nbdist.machine.lending import link_packages, own_path
from nbdist.protocol.commands import Start
from nbdist.protocol.jobs import HOOK_VARIABLE, OPTIONS_FILE
from nbdist.protocol.program import Program
from nbdist.protocol.sandbox import Confinement

_CONFINED = (
    "import sys; sys.path[:] = sys.argv.pop(1).split(':'); "
    "from nbdist.rank.start.confinement import run_command; run_command()"
)


def write_hook(folder: Path, options: bytes) -> Path:
    hook = folder / "sitecustomize.py"
    shutil.copyfile(Path(__file__).parents[2] / "rank" / "job_hook.py", hook)
    (folder / "python").write_text(f"{sys.executable}\n{own_path()}")
    (folder / OPTIONS_FILE).write_bytes(options)
    link_packages(folder / "lent")
    return hook


def start_command(
    order: Start,
    program: Program,
    hook: Path,
    confinement: Confinement | None,
    output: Sequence[int],
) -> int:
    interpreter, (stdout, stderr) = order.interpreter, output
    path = filter(None, [str(hook.parent), interpreter.env.get("PYTHONPATH")])
    env = interpreter.env | {HOOK_VARIABLE: str(hook), "PYTHONPATH": os.pathsep.join(path)}
    words = [program.target, *program.args]
    if program.kind == "module":
        words.insert(0, "-m")
    if program.kind != "command":
        words = [interpreter.python, *interpreter.flags, *words]
    if confinement is not None:
        described = msgspec.json.encode(confinement).decode()
        words = [sys.executable, "-I", "-S", "-c", _CONFINED, own_path(), described, *words]
    return os.posix_spawn(
        shutil.which(words[0], path=env.get("PATH")) or words[0],
        words,
        env,
        file_actions=[
            (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
            (os.POSIX_SPAWN_DUP2, stdout, 1),
            (os.POSIX_SPAWN_DUP2, stderr, 2),
        ],
        setpgroup=0,
        setsigdef=[signal.SIGINT, signal.SIGPIPE, signal.SIGXFSZ],  # Python ignores the last two
    )


def orphans_of(hook: Path) -> set[int]:
    """The job's processes that have become the node's children, as `nohup ... &` does."""
    found = set()
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if child.environ().get(HOOK_VARIABLE) == str(hook):
                found.add(child.pid)
    return found


def may_have_orphans(hook: Path) -> bool:
    """A process shows no variables in the middle of an exec, nor once it has forked and exited."""
    for child in psutil.Process().children():
        try:
            env = child.environ()
        except psutil.NoSuchProcess:
            return True
        except psutil.AccessDenied:
            continue
        if not env or env.get(HOOK_VARIABLE) == str(hook):
            return True
    return False


def exit_descriptor(pid: int) -> int:
    """It becomes readable when the process has exited, whoever its parent is."""
    with contextlib.suppress(AttributeError, OSError):  # conda's Python, or Linux before 5.3
        return os.pidfd_open(pid)
    process = psutil.Process(pid)
    readable, writable = os.pipe()

    def watch() -> None:
        with contextlib.suppress(psutil.Error):  # `wait` could take the status from the node
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.05)
        os.close(writable)

    threading.Thread(target=watch, name="nbdist-exit", daemon=True).start()
    return readable


def starters_of(pid: int) -> list[psutil.Process]:
    """Its ancestors within the job."""
    with contextlib.suppress(psutil.Error):
        parents = psutil.Process(pid).parents()
        pids = [parent.pid for parent in parents]
        if os.getpid() in pids:
            return parents[: pids.index(os.getpid())]
    return []


def python_of_unhooked_rank(hook: Path, pids: set[int]) -> str | None:
    """A script that replaces PYTHONPATH has the hook only in environments with `nbdist.pth`."""
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            for process in psutil.Process(pid).children(recursive=True):
                env, python = process.environ(), Path(next(iter(process.cmdline()), ""))
                has_path = str(hook.parent) in env.get("PYTHONPATH", "")
                has_file = any(python.parent.parent.glob("lib/python*/*-packages/nbdist.pth"))
                is_python = python.is_absolute() and python.name.startswith("python")
                if "LOCAL_RANK" in env and is_python and not (has_path or has_file):
                    return str(python)
    return None
