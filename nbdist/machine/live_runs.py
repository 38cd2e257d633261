"""The notes beside the key that say where detached and held runs listen.

A recording has only a note's name, so opening somebody else's never connects to anything.
"""

import contextlib
import os
import re
import socket
from pathlib import Path

import msgspec
import psutil

from nbdist.errors import NbdistError
from nbdist.machine.addresses import Endpoint
from nbdist.machine.keys import key_file


class LiveRun(msgspec.Struct, frozen=True):
    address: Endpoint
    host: str
    pid: int


def _note(run_id: str) -> Path:
    return key_file().with_name(f"{key_file().name}.run-{run_id}")


def post(run_id: str, address: Endpoint) -> None:
    note = _note(run_id)
    try:
        note.touch(0o600)
        note.write_bytes(msgspec.json.encode(LiveRun(address, socket.gethostname(), os.getpid())))
    except OSError as error:
        raise NbdistError(
            f"Cannot write {note} ({error.strerror}), by which a notebook finds the run: set "
            "NBDIST_KEY_FILE to a path in a folder of your own."
        ) from None


def withdraw(run_id: str) -> None:
    with contextlib.suppress(OSError):
        _note(run_id).unlink()


def find(run_id: str) -> LiveRun | None:
    if not re.fullmatch("[0-9a-f]{32}", run_id):
        return None
    try:
        run = msgspec.json.decode(_note(run_id).read_bytes(), type=LiveRun)
    except (OSError, msgspec.DecodeError, UnicodeError):
        return None
    if run.host == socket.gethostname() and not psutil.pid_exists(run.pid):
        return None
    return run
