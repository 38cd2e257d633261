"""Runs in place of a job's launcher: tells the node what to launch, and exits as the ranks did.

It has the launcher's folder and variables, so its line is read exactly as a pasted one is.
"""

import contextlib
import os
import shlex
import signal
import socket
import sys
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import msgspec
import psutil

from nbdist.errors import NbdistError
from nbdist.launching.jobs import stamps_of, without_hook
from nbdist.launching.resolution import resolve
from nbdist.launching.spec import LaunchOptions, LaunchRefused, LaunchSpec, encode_spec
from nbdist.protocol import framing
from nbdist.protocol.events import Event, Notice
from nbdist.protocol.jobs import HOOK_VARIABLE, OPTIONS_FILE, SOCKET_FILE, LauncherReached


def main() -> NoReturn:
    """The arguments are the launcher's interpreter, and that interpreter's own."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    words, environment = sys.argv[1:], dict(os.environ)
    folder = Path(environment[HOOK_VARIABLE]).parent
    options = msgspec.msgpack.decode((folder / OPTIONS_FILE).read_bytes(), type=LaunchOptions)
    os.environ.clear()
    os.environ.update(without_hook(environment))
    try:
        event = LauncherReached(encode_spec(_launch_of(words, options)))
    except LaunchRefused as refusal:
        event = LauncherReached(None, refusal.verdict)
    except NbdistError as error:
        _tell_node(folder, Notice(f"The launcher runs itself, so restarts are cold. {error}"))
        os.execve(words[0], words, environment | {"NBDIST_JOB_OWN_LAUNCHER": "1"})
    status = _tell_node(folder, event).recv(1)
    os._exit(status[0] if status else 1)


def _launch_of(words: list[str], options: LaunchOptions) -> LaunchSpec:
    spec = resolve(words, options)
    if spec.is_job:
        raise NbdistError("It starts a program that is not Python.")
    if spec.remote is not None:
        raise NbdistError("It is for several machines, of which only this one is watched.")
    shown = words[1:]
    if shown[0].startswith("-"):
        shown.insert(0, "python")
    else:
        shown[0] = Path(shown[0]).name
    scripts = stamps_of(_scripts_above() - {str(Path(word).absolute()) for word in words})
    return replace(spec, command=shlex.join(shown), inherited=dict(os.environ), job_files=scripts)


def _scripts_above() -> set[str]:
    """The files that this process's parents within the job have open, as a shell has its script."""
    files: set[str] = set()
    for parent in psutil.Process().parents():
        with contextlib.suppress(psutil.Error):
            if HOOK_VARIABLE not in parent.environ():
                break
            files |= {file.path for file in parent.open_files() if file.mode == "r"}
    return files


def _tell_node(folder: Path, event: Event) -> socket.socket:
    node = socket.socket(socket.AF_UNIX)
    node.connect(str(folder / SOCKET_FILE))
    socket.send_fds(node, [b"."], [1, 2])
    node.sendall(framing.frame(event))
    return node
