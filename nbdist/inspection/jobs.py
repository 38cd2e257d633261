"""Finds the ranks of the user's own jobs among this machine's processes."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import psutil

from nbdist.common.secrets import Secrets, secrets_in_launch
from nbdist.common.wording import clip, name_ranks
from nbdist.errors import NbdistError
from nbdist.inspection import py_spy
from nbdist.machine.processes import command_of

MOST_RANKS = 2**17

# The rank, the number of ranks, and what tells jobs apart.
_SCHEDULERS = (
    ("SLURM_PROCID", "SLURM_NTASKS", ("SLURM_JOB_ID", "SLURM_STEP_ID")),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", ("PMIX_NAMESPACE",)),
    ("PMI_RANK", "PMI_SIZE", ("PMI_KVSNAME",)),
)
_RENDEZVOUS = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")
_LAUNCHER = re.compile(
    r"torchrun|torch\.distributed\.(run|launch)|accelerate(\.commands\.launch)?"
    r"|deepspeed(\.launcher\.launch)?"
)


class Identity(NamedTuple):
    job: tuple[object, ...]
    rank: int
    world_size: int
    local: range = range(0)  # the ranks that its launcher has started on this machine
    by_scheduler: bool = False


@dataclass
class Job:
    world_size: int
    ranks: dict[int, psutil.Process] = field(default_factory=dict)
    local: set[int] = field(default_factory=set)


def find_job(pid: int | None) -> Job:
    """With a pid, only the processes below its launcher are looked at."""
    if pid is None:
        owner = int(os.environ.get("SUDO_UID", 0)) if os.getuid() == 0 else os.getuid()
        return _only(_jobs_among(psutil.process_iter(), owner), "You have no running job here")
    try:
        process = psutil.Process(pid)
        owner = process.uids().real
        if os.getuid() not in (0, owner):
            raise NbdistError(f"Process {pid} is another user's: name one of your own.")
        jobs = _jobs_of(process, owner)
    except (psutil.NoSuchProcess, ValueError, OverflowError):
        raise NbdistError(
            f"There is no process {pid}: leave the pid out, and nbdist finds your job."
        ) from None
    return _only(jobs, f"Process {pid} is neither a rank nor the launcher of one")


def _jobs_of(process: psutil.Process, owner: int) -> list[Job]:
    """Those that it has started, or else the one that it is a part of."""
    launcher = _is_launcher(process) or _identity(environment(process)) is None
    if launcher and (jobs := _jobs_below(process, owner)):
        return jobs
    family = {process, *process.children(recursive=True)}
    for ancestor in process.parents():
        if not _is_in_a_job(process):
            break
        family.add(process)
        process = ancestor
    jobs = _jobs_below(process, owner)
    return [job for job in jobs if not family.isdisjoint(job.ranks.values())]


def _is_in_a_job(process: psutil.Process) -> bool:
    """As a rank, its worker or the shell around it."""
    if _is_launcher(process):
        return False
    if _identity(environment(process)) is not None:
        return True
    with contextlib.suppress(psutil.Error):  # multiprocessing sets no variables
        words, parent = process.cmdline(), process.parent()
        return "--multiprocessing-fork" in words or (
            parent is not None and words == parent.cmdline()
        )
    return False


def _only(jobs: list[Job], none_found: str) -> Job:
    if not jobs:
        raise NbdistError(
            f"{none_found}. A rank is a Python process that torchrun, "
            "accelerate, deepspeed, srun, mpirun or mp.spawn started, or that has RANK and "
            "WORLD_SIZE set. Run this on the job's machine, and inside its container."
        )
    if len(jobs) == 1:
        return jobs[0]
    lines = []
    for job in jobs:
        first = job.ranks[min(job.ranks)]
        secrets = Secrets(secrets_in_launch(environment(first)))
        command = command_of(first.pid) or ""
        if "multiprocessing.spawn" in command and (parent := _parent(first)):
            command = command_of(parent.pid) or command
        command = clip(secrets.mask(command), 100)
        lines.append(f"  {first.pid:>7}  {name_ranks(job.ranks)}: {command}")
    raise NbdistError("\n".join([f"There are {len(jobs)} jobs; give the pid of one:", *lines]))


def _jobs_below(process: psutil.Process, owner: int) -> list[Job]:
    return _jobs_among([process, *process.children(recursive=True)], owner)


def _jobs_among(processes: Iterable[psutil.Process], owner: int) -> list[Job]:
    own = [process for process in processes if _belongs_to(process, owner)]
    others = [process for process in own if not _is_launcher(process)]
    ranks = list(_ranks_among(list(filter(_has_torch, others))))
    if not ranks:  # a job may hang before it has imported torch
        ranks = list(_ranks_among(list(filter(_is_python_rank, others))))
    jobs: dict[object, Job] = {}
    for process, identity in ranks:
        job = jobs.setdefault(identity.job, Job(identity.world_size))
        job.world_size = max(job.world_size, identity.world_size)
        job.ranks.setdefault(identity.rank, process)
        job.local.update(identity.local)
    if not jobs and (closed := next(filter(_is_closed, own), None)):
        raise py_spy.Denied(closed.pid)
    for job in jobs.values():
        _complete(job, set(own))
    return list(jobs.values())


def _ranks_among(candidates: list[psutil.Process]) -> Iterator[tuple[psutil.Process, Identity]]:
    identities = {process: _identity(environment(process)) for process in candidates}
    parents = {p: parent for p in candidates if (parent := _parent(p)) and parent in identities}
    # A worker inherits the variables of its rank, and so does a rank that mp.spawn has started.
    inheriting = [p for p in parents if _number(identities[p]) == _number(identities[parents[p]])]
    unnamed = [
        p for p in inheriting if (inherited := identities[p]) is None or inherited.by_scheduler
    ]
    identities |= dict.fromkeys(inheriting) | _spawned(unnamed)
    starters = {parents.get(process) for process, identity in identities.items() if identity}
    for process, identity in identities.items():
        if identity is not None and process not in starters:
            yield process, identity


def _number(identity: Identity | None) -> tuple[int, int] | None:
    return (identity.rank, identity.world_size) if identity else None


def _spawned(processes: list[psutil.Process]) -> dict[psutil.Process, Identity]:
    """mp.spawn passes the rank and their number as arguments, which only the stacks show."""
    parents = {process: found.pid for process in processes if (found := _parent(process))}
    dumps = py_spy.dump({*(process.pid for process in parents), *parents.values()})
    spawned = {}
    for process, parent in parents.items():
        rank = _spawn_argument(dumps[process.pid], "i")
        if rank is not None:
            count = max(_spawn_argument(dumps[parent], "nprocs") or 0, rank + 1)
            spawned[process] = Identity((parent,), rank, count, range(count))
    return spawned


def _spawn_argument(threads: list[py_spy.Thread] | str, name: str) -> int | None:
    frames = threads[0].frames if threads and not isinstance(threads, str) else []
    for frame in frames:
        if frame.filename.endswith("/multiprocessing/process.py"):  # the rest is its parent's
            break
        if frame.filename.endswith("/torch/multiprocessing/spawn.py"):
            for local in frame.locals or ():
                if local.name == name and local.repr and local.repr.isdecimal():
                    return int(local.repr)
    return None


def _complete(job: Job, own: set[psutil.Process]) -> None:
    """Adds ranks that have yet to import torch, and Lightning's rank 0, which starts the rest."""
    first = job.ranks[min(job.ranks)]
    parent, variables = _parent(first), environment(first)
    if parent is None or (wanted := _identity(variables)) is None:
        return
    for sibling in (process for process in own if _parent(process) == parent):
        if job.local - job.ranks.keys() and _is_closed(sibling):
            raise py_spy.Denied(sibling.pid)
        identity = _identity(environment(sibling))
        if identity and identity.job == wanted.job and not _is_launcher(sibling):
            job.ranks.setdefault(identity.rank, sibling)
    if "NODE_RANK" in variables and "RANK" not in variables and _has_torch(parent):
        job.ranks[0] = parent


def _identity(variables: Mapping[str, str]) -> Identity | None:
    numbers = {
        name: int(value)
        for name, value in variables.items()
        if value.isdecimal() and len(value) < 9 and int(value) <= MOST_RANKS
    }
    size, local_rank = numbers.get("WORLD_SIZE", 0), numbers.get("LOCAL_RANK")
    rank = numbers.get("RANK")
    if rank is None and local_rank is not None and numbers.get("NODE_RANK") == 0:  # Lightning
        rank = local_rank
    if rank is not None and rank < size:
        first = rank - (local_rank or 0)
        local = range(max(first, 0), min(first + numbers.get("LOCAL_WORLD_SIZE", 0), size))
        return Identity((size, *map(variables.get, _RENDEZVOUS)), rank, size, local)
    for rank_name, size_name, job_names in _SCHEDULERS:
        rank, size = numbers.get(rank_name), numbers.get(size_name, 0)
        if rank is not None and rank < size and size > 1:
            return Identity((size, *map(variables.get, job_names)), rank, size, by_scheduler=True)
    return None


def environment(process: psutil.Process) -> dict[str, str]:
    """As it was when the process started."""
    try:
        return process.environ()
    except psutil.Error:
        return {}


def _parent(process: psutil.Process) -> psutil.Process | None:
    with contextlib.suppress(psutil.Error):
        return process.parent()
    return None


def _belongs_to(process: psutil.Process, owner: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.uids().real == owner and process.status() != psutil.STATUS_ZOMBIE
    return False


def _is_launcher(process: psutil.Process) -> bool:
    """Under Slurm and Kubernetes, a launcher has a rank's variables too."""
    with contextlib.suppress(psutil.Error):
        words = [word for word in process.cmdline() if not word.startswith("-")]
        return any(_LAUNCHER.fullmatch(Path(word).name) for word in words[:2])
    return False


def _has_torch(process: psutil.Process) -> bool:
    with contextlib.suppress(OSError):
        return b"/libtorch_python.so" in Path(f"/proc/{process.pid}/maps").read_bytes()
    return False


def _is_python(process: psutil.Process) -> bool:
    return "python" in (command_of(process.pid) or "").partition(" ")[0]


def _is_python_rank(process: psutil.Process) -> bool:
    identity = _identity(environment(process)) if _is_python(process) else None
    return identity is not None and not identity.by_scheduler and process.pid != os.getpid()


def _is_closed(process: psutil.Process) -> bool:
    """Whether it is a Python whose memory may not be read, so that it could be a rank."""
    try:
        process.environ()
    except psutil.AccessDenied:
        return _is_python(process)
    except psutil.Error:
        pass
    return False
