"""Waits for another notebook, once a job's own has gone."""

import contextlib
import socket
import time
from collections.abc import Iterator

from nbdist.machine.address_file import posted_notebook
from nbdist.machine.addresses import Endpoint

INTERVAL = 1.0


def new_notebooks(last: Endpoint) -> Iterator[Endpoint]:
    """Each is given once, so that one which refuses this process is not asked over and over."""
    seen = None
    while True:
        time.sleep(INTERVAL)
        waiting = posted_notebook() or _if_listening(last)
        if waiting is not None and waiting != seen:
            yield waiting
        seen = waiting


def _if_listening(address: Endpoint) -> Endpoint | None:
    """Another machine sees the notebook's note only if it shares the home folder."""
    with contextlib.suppress(OSError), socket.create_connection((address.host, address.port), 1):
        return address
    return None
