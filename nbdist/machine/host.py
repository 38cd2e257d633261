"""Room on the host: memory under its cgroup's limit, shared memory and disks."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from nbdist.machine.cgroups import lines_of, memory_cgroups


@dataclass(frozen=True)
class Room:
    place: str
    total: int
    free: int


@dataclass(frozen=True)
class Host:
    memory: Room
    shared_memory: Room | None
    disks: tuple[Room, ...]


def read_host(cwd: str, env: Mapping[str, str]) -> Host:
    cache = env.get("HF_HOME") or env.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Host(
        memory=host_memory(),
        shared_memory=_room("/dev/shm"),
        disks=_disks(cwd, env.get("TMPDIR") or tempfile.gettempdir(), str(cache)),
    )


def host_memory() -> Room:
    """The machine's, or a cgroup's if that has less free, as in a container or a Slurm job."""
    machine = psutil.virtual_memory()
    limits = [room for room in cgroup_limits() if room.total < machine.total]
    rooms = [Room("the machine", machine.total, machine.available), *limits]
    return min(rooms, key=lambda room: room.free)


def cgroup_limits(root: Path = Path("/")) -> Iterator[Room]:
    """The limit of this process's cgroup, and of each one above it."""
    for folders, files in memory_cgroups(root):
        for folder in folders:
            with contextlib.suppress(IndexError, ValueError):  # no such file, or "max"
                limit = int(lines_of(folder / files.limit)[0])
                usage = int(lines_of(folder / files.usage)[0])
                yield Room("this cgroup", limit, max(0, limit - usage + _page_cache(folder)))


def _page_cache(folder: Path) -> int:
    """It counts as usage, and yet the kernel gives it back on demand."""
    stat = dict(line.split() for line in lines_of(folder / "memory.stat"))
    keys = ("active_file", "inactive_file")
    return sum(int(stat.get(f"total_{key}", stat.get(key, 0))) for key in keys)


def _disks(*folders: str) -> tuple[Room, ...]:
    """One reading for each file system that a run can write to."""
    rooms: dict[int, Room] = {}
    for folder in filter(lambda folder: os.access(folder, os.W_OK), folders):
        if room := _room(folder):
            rooms.setdefault(Path(folder).stat().st_dev, room)
    return tuple(rooms.values())


def _room(folder: str) -> Room | None:
    try:
        usage = shutil.disk_usage(folder)
    except OSError:
        return None
    # Some network file systems report no size at all.
    if not usage.total:
        return None
    return Room(folder, usage.total, usage.free)
