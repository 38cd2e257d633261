"""The files that a node reads when its rank has died, or cannot answer."""

import contextlib
import os
import signal
from pathlib import Path

import msgspec

from nbdist.protocol.framing import encode
from nbdist.protocol.records import QUEUE_DEPTH, Collective

# Makes faulthandler dump every stack. Scripts and schedulers use SIGUSR1 and SIGUSR2 themselves.
DUMP_SIGNAL = signal.SIGRTMIN + 3 if hasattr(signal, "SIGRTMIN") else signal.SIGIO

_SLOTS = QUEUE_DEPTH
_SLOT_SIZE = 1024


def stacks_file(folder: str | Path, rank: int) -> Path:
    return Path(folder, f"rank{rank}.stacks")


def _collectives_file(folder: str | Path, rank: int) -> Path:
    return Path(folder, f"rank{rank}.collectives")


class CollectiveLog:
    """A ring of the last collectives, written before each is issued: gloo aborts on a mismatch."""

    def __init__(self, folder: str, rank: int) -> None:
        self._fd = os.open(_collectives_file(folder, rank), os.O_WRONLY | os.O_CREAT, 0o600)
        self._count = 0

    def write(self, call: Collective) -> None:
        self._count += 1
        body = encode((self._count, call))
        if len(body) + 2 <= _SLOT_SIZE:
            with contextlib.suppress(OSError):  # a full disk must not fail the collective
                slot = self._count % _SLOTS * _SLOT_SIZE
                os.pwrite(self._fd, len(body).to_bytes(2, "big") + body, slot)

    def clear(self) -> None:
        os.ftruncate(self._fd, 0)

    def heartbeat(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self._fd)


def last_heartbeat(folder: str | Path, rank: int) -> int | None:
    try:
        return _collectives_file(folder, rank).stat().st_mtime_ns
    except OSError:
        return None


def read_collectives(folder: str | Path, rank: int) -> tuple[Collective, ...]:
    try:
        ring = _collectives_file(folder, rank).read_bytes()
    except OSError:
        return ()
    calls = {}
    for slot in range(0, len(ring), _SLOT_SIZE):
        body = ring[slot + 2 : slot + 2 + int.from_bytes(ring[slot : slot + 2], "big")]
        with contextlib.suppress(msgspec.DecodeError, UnicodeError):  # empty, or half-written
            count, call = msgspec.msgpack.decode(body, type=tuple[int, Collective])
            calls[count] = call
    return tuple(calls[count] for count in sorted(calls))
