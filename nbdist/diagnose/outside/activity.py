"""What a rank does, judged by its stack and by what it has used while it was watched."""

import re
from typing import Literal, NamedTuple

from nbdist.common.units import duration
from nbdist.diagnose.outside.readings import JobReading, RankReading
from nbdist.protocol.records import MEETINGS

Kind = Literal["works", "waits", "idle", "suspended", "exits", "unclear"]

# Shares of a core. The threads of gloo and NCCL poll, and use up to a few hundredths.
BUSY_THREAD = 0.02
BUSY_OTHERS = 0.1
BUSY_IO = 2**16  # bytes
BUSY_PAGE_FAULTS = 16
POLLING_WAKEUPS = 20
SHORT_SLEEP = 60.0  # seconds

_SYNCHRONIZES = re.compile(r"\.(item|cpu|tolist|synchronize)\(|_cuda_synchronize")
_WAITS_IN_PYTHON = ("/socket.py", "/ssl.py", "/threading.py", "/selectors.py", "/subprocess.py")
_ON_THE_HOST = re.compile(r"/torch/(utils/data|_dynamo|_inductor|serialization)|/tokenization_")


class Activity(NamedTuple):
    kind: Kind
    words: str  # follows "rank 1: "; empty for a rank that waits


def activity_of(rank: RankReading, job: JobReading) -> Activity:
    if rank.suspended:
        return Activity("suspended", "suspended by a signal or a debugger")
    if rank.unreadable:
        return Activity("unclear", f"not readable ({rank.unreadable})")
    if rank.call is not None or _waits_for_gpu(rank):
        return _in_a_wait(rank, job)
    return _elsewhere(rank)


def _waits_for_gpu(rank: RankReading) -> bool:
    """An NCCL call returns at once. The thread then spins in whichever line needs the GPU."""
    if not rank.on_nccl or not rank.frames or rank.moved:
        return False
    top, usage = rank.frames[-1], rank.usage
    if _ON_THE_HOST.search(top.file) or usage.page_faults >= BUSY_PAGE_FAULTS:
        return False
    if _SYNCHRONIZES.search(top.code):
        return True
    if rank.holds_gil or rank.sleep_left is not None or usage.io_bytes >= BUSY_IO:
        return False
    in_python = top.file.endswith(_WAITS_IN_PYTHON)
    return usage.cpu >= BUSY_THREAD or (usage.wakeups >= POLLING_WAKEUPS and not in_python)


def _in_a_wait(rank: RankReading, job: JobReading) -> Activity:
    if rank.call is not None and rank.call.op in MEETINGS and not rank.script_moved:
        return Activity("waits", "")  # it retries and polls, so it is never quite idle
    if rank.moved or rank.script_moved or rank.usage.page_faults >= BUSY_PAGE_FAULTS:
        return Activity("works", "running")
    # NCCL's thread for the network spins while it waits for another machine.
    if rank.usage.threads_cpu >= BUSY_OTHERS and not (rank.on_nccl and job.remote):
        return Activity("works", "computing")
    if not rank.on_nccl and (rank.usage.wakeups > 1 or rank.usage.cpu >= BUSY_THREAD):
        return Activity("works", "running")
    if rank.gpu == "computes":
        return Activity("works", "waiting for its GPU, which computes")
    if rank.gpu == "may compute":
        return Activity("unclear", "waiting for its GPU, which may be the one that computes")
    return Activity("waits", "")


def _elsewhere(rank: RankReading) -> Activity:
    usage = rank.usage
    if usage.io_bytes >= BUSY_IO:
        return Activity("works", "reading or writing")
    if usage.cpu >= BUSY_THREAD or max(usage.threads_cpu, usage.children_cpu) >= BUSY_OTHERS:
        return Activity("works", "computing")
    if rank.sleep_left is not None and rank.polls:
        return Activity("idle", "sleeping in a loop")
    if rank.script_moved:
        return Activity("works", "running")
    if rank.sleep_left is not None:
        kind: Kind = "works" if rank.sleep_left < SHORT_SLEEP else "idle"
        return Activity(kind, f"sleeping for another {duration(rank.sleep_left)}")
    if rank.waits_for_disk:
        return Activity("unclear", "waiting for a disk or a network file system")
    if not rank.frames or any(frame.function == "_shutdown" for frame in rank.frames[-1:]):
        return Activity("exits", "exiting")
    if rank.frames[-1].file.endswith(("/socket.py", "/ssl.py")) and usage.wakeups > 1:
        return Activity("works", "receiving from the network")
    if any("/torch/utils/data/" in frame.file for frame in rank.frames):
        return Activity("idle", "idle in its DataLoader")
    return Activity("idle", "idle")
