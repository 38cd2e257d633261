"""The note beside the key by which a notebook tells processes where to attach."""

import contextlib
import os
import socket
from pathlib import Path

from nbdist.machine.addresses import Endpoint, parse_endpoint
from nbdist.machine.keys import key_file

ADDRESS_VARIABLE = "NBDIST_ADDRESS"


def _note() -> Path:
    return key_file().with_name(key_file().name + ".waiting")


def _text(address: Endpoint) -> str:
    return f"{address} {socket.gethostname()} {os.getpid()}"


def post(address: Endpoint) -> None:
    with contextlib.suppress(OSError):  # the key may be in a read-only folder
        _note().write_text(_text(address))


def withdraw(address: Endpoint) -> None:
    with contextlib.suppress(OSError):
        if _note().read_text() == _text(address):
            _note().unlink()


def waiting_notebook(named: str | None = None) -> Endpoint | None:
    """The one that is named here or in the variable, else the last of this user's to wait."""
    if named := named or os.environ.get(ADDRESS_VARIABLE):
        return parse_endpoint(named, needs_port=True)
    return posted_notebook()


def posted_notebook() -> Endpoint | None:
    try:
        address, host, pid = _note().read_text().split()
        if host == socket.gethostname():
            os.kill(int(pid), 0)  # only asks whether the kernel is still there
    except (OSError, ValueError):
        return None
    return parse_endpoint(address, needs_port=True)
