"""What the kernel's files in /proc say about a process."""

import contextlib
import os
import platform
import struct
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import psutil

from nbdist.diagnose.outside.readings import Usage

LONGEST_POLL = 0.001  # seconds of CPU time between two sleeps

# By machine: the numbers of clock_nanosleep, and of the selects that Python 3.10 sleeps in.
_SLEEPS = {"x86_64": (230, (23, 270)), "aarch64": (115, (72,))}


class Task(NamedTuple):
    name: str
    state: str
    cpu: float  # seconds
    wakeups: int
    page_faults: int


_NEW = Task("", "", 0.0, 0, 0)


@dataclass(frozen=True)
class Counters:
    time: float
    tasks: dict[int, Task] = field(default_factory=dict)  # by thread id
    children_cpu: float = 0.0
    io_bytes: int = 0


def read_counters(process: psutil.Process) -> Counters:
    tasks, children_cpu, io_bytes = {}, 0.0, 0
    with contextlib.suppress(psutil.Error, OSError):
        for folder in Path(f"/proc/{process.pid}/task").iterdir():
            with contextlib.suppress(OSError):  # a thread that has just ended
                tasks[int(folder.name)] = _task(folder)
        for member in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                times = member.cpu_times()
                children_cpu += times.children_user + times.children_system
                if member != process:
                    children_cpu += times.user + times.system
                with contextlib.suppress(AttributeError, ValueError):  # the kernel does not count
                    io = member.io_counters()
                    io_bytes += io.read_chars + io.write_chars + io.read_bytes
    return Counters(time.monotonic(), tasks, children_cpu, io_bytes)


def _task(folder: Path) -> Task:
    head, _, tail = (folder / "stat").read_text(errors="replace").rpartition(") ")
    fields = tail.split()
    cpu = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    status = (folder / "status").read_text(errors="replace")
    wakeups = status.partition("\nvoluntary_ctxt_switches:")[2].split() or ["0"]
    faults = int(fields[7]) + int(fields[9])
    return Task(head.partition("(")[2], fields[0], cpu, int(wakeups[0]), faults)


def usage_between(before: Counters, after: Counters, thread: int) -> Usage:
    seconds = after.time - before.time
    first, last = before.tasks.get(thread, _NEW), after.tasks.get(thread, _NEW)
    # On a GPU, autograd's threads spin in a wait just as the main thread does.
    others = [
        _cpu_share(before.tasks.get(other, _NEW), task, seconds)
        for other, task in after.tasks.items()
        if other != thread and not task.name.startswith("pt_autograd")
    ]
    return Usage(
        cpu=_cpu_share(first, last, seconds),
        wakeups=last.wakeups - first.wakeups,
        page_faults=last.page_faults - first.page_faults,
        threads_cpu=sum(others),
        children_cpu=(after.children_cpu - before.children_cpu) / seconds,
        io_bytes=after.io_bytes - before.io_bytes,
    )


def _cpu_share(first: Task, last: Task, seconds: float) -> float:
    """On a crowded machine, a thread that computes gets only a part of the core that it wants."""
    used = last.cpu - first.cpu
    if last.state == "R" and used >= (last.wakeups - first.wakeups) * LONGEST_POLL:
        return 1.0
    return used / seconds


def sleep_left(pid: int, thread: int) -> float | None:
    """The seconds until `time.sleep` returns, at the most, from its system call's arguments."""
    nanosleep, selects = _SLEEPS.get(platform.machine(), (None, ()))
    with contextlib.suppress(OSError, ValueError, IndexError, struct.error):
        words = Path(f"/proc/{pid}/task/{thread}/syscall").read_text().split()
        number, *arguments = (int(word, 0) for word in words)
        if number == nanosleep and arguments[:2] == [time.CLOCK_MONOTONIC, 1]:  # until a time
            return max(0.0, _seconds_at(pid, arguments[2]) - time.monotonic())
        if number in selects and arguments[0] == 0:  # on no file
            return _seconds_at(pid, arguments[4])
    return None


def _seconds_at(pid: int, address: int) -> float:
    with Path(f"/proc/{pid}/mem").open("rb", buffering=0) as memory:
        seconds, nanoseconds = struct.unpack("qq", os.pread(memory.fileno(), 16, address))
    return float(seconds + nanoseconds / 1e9)
