"""What can be learnt about a rank without its help."""

import contextlib
import os
import re
import signal
import time
from collections.abc import Iterator
from pathlib import Path

from nbdist.protocol import crash_files
from nbdist.protocol.events import Event, Exited
from nbdist.protocol.nodes import ExitedUnobserved
from nbdist.protocol.records import Stack
from nbdist.protocol.stack_dumps import read_dump

DUMP_DEADLINE = 1.0

_FATAL = re.compile(rb"Fatal Python error: (Segmentation|Aborted|Bus|Floating|Illegal)")
_SIGNALS = {
    b"Segmentation": signal.SIGSEGV,
    b"Aborted": signal.SIGABRT,
    b"Bus": signal.SIGBUS,
    b"Floating": signal.SIGFPE,
    b"Illegal": signal.SIGILL,
}


def examine(folder: Path, rank: int, code: int, dump_from: int, oom_kill: bool) -> Exited:
    killed = code == -signal.SIGKILL and oom_kill
    return Exited(
        code,
        stacks=tuple(read_stacks(folder, rank, dump_from)),
        collectives=crash_files.read_collectives(folder, rank),
        oom_kill="the kernel's count of OOM kills rose as the rank died" if killed else None,
    )


def examine_unowned(
    folder: Path, rank: int, dump_from: int, oom_kill: bool, *, reported: bool
) -> Iterator[Event]:
    """Only a parent learns an exit status, but a crash leaves its name in the stack dump."""
    dump, code = b"", 0
    with contextlib.suppress(OSError):
        dump = crash_files.stacks_file(folder, rank).read_bytes()[dump_from:]
    if fatal := _FATAL.search(dump):
        code = -_SIGNALS[fatal[1]]
    elif not reported:
        yield ExitedUnobserved(oom_kill)
    yield examine(folder, rank, code, dump_from, oom_kill=False)


def dump_stacks(
    folder: Path, pids: dict[int, int], offsets: dict[int, int]
) -> dict[int, list[Stack]]:
    """faulthandler answers a signal even while native code holds the GIL.

    `offsets` is told where each rank's file now ends.
    """
    files = {rank: crash_files.stacks_file(folder, rank) for rank in pids}
    starts = {rank: file.stat().st_size for rank, file in files.items() if file.exists()}
    for rank in starts:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pids[rank], crash_files.DUMP_SIGNAL)
    sizes, give_up = starts, time.monotonic() + DUMP_DEADLINE
    while time.monotonic() < give_up:
        time.sleep(0.05)
        before, sizes = sizes, {rank: files[rank].stat().st_size for rank in starts}
        if sizes == before and all(sizes[rank] > starts[rank] for rank in starts):
            break
    offsets |= sizes
    return {rank: read_stacks(folder, rank, starts.get(rank, 0)) for rank in pids}


def read_stacks(folder: Path, rank: int, start: int) -> list[Stack]:
    return read_dump(crash_files.stacks_file(folder, rank), start)
