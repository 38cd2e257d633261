"""User and mount namespaces, and the mounts in them."""

import ctypes
import os
import re
import struct
from collections.abc import Sequence
from pathlib import Path

from nbdist.machine.syscalls import call

NEW_MOUNTS = 0x20000
NEW_USERS = 0x10000000

BIND = 0x1000
MOVE = 0x2000
RECURSIVE = 0x4000
UNBINDABLE = 0x20000
PRIVATE = 0x40000

_MOUNT_SETATTR = 442  # the same on every architecture, since Linux 5.12
_AT_FDCWD = -100
_AT_RECURSIVE = 0x8000
_READ_ONLY = 1
_CAPABILITIES_VERSION = 0x20080522


def unshare(flags: int) -> None:
    call("unshare", flags)


def join(namespaces: Sequence[str]) -> None:
    """The process must have one thread. It keeps its working directory and its privileges."""
    folder = Path.cwd()
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITIES_VERSION, 0))
    capabilities = ctypes.create_string_buffer(24)
    call("capget", header, capabilities)
    for fd in [os.open(file, os.O_RDONLY) for file in namespaces]:
        call("setns", fd, 0)
        os.close(fd)
    call("capset", header, capabilities)  # joining a user namespace grants them all
    os.chdir(folder)


def map_ids(pid: int) -> None:
    """Let everyone be themselves in a new user namespace. Only root may map more than its own."""
    process = Path(f"/proc/{pid}")
    (process / "setgroups").write_text("deny")
    for name, own in (("uid_map", os.geteuid()), ("gid_map", os.getegid())):
        known = map(str.split, Path("/proc/self", name).read_text().splitlines())
        everyone = "".join(f"{first} {first} {count}\n" for first, _, count in known)
        try:
            (process / name).write_text(everyone)
        except PermissionError:
            (process / name).write_text(f"{own} {own} 1")


def mount(source: Path | str, target: Path, flags: int, kind: str = "", options: str = "") -> None:
    source_, target_, kind_, options_ = map(os.fsencode, (source, target, kind, options))
    call("mount", source_, target_, kind_, flags, options_)


def make_read_only(target: Path) -> None:
    """A mount, and all below it."""
    change = struct.pack("4Q", _READ_ONLY, 0, 0, 0)
    path = os.fsencode(target)
    call("syscall", _MOUNT_SETATTR, _AT_FDCWD, path, _AT_RECURSIVE, change, len(change))


def mount_points() -> dict[Path, bool]:
    """Each with whether it is writable."""
    points = {}
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        _, _, _, _, escaped, options, *_ = line.split(b" ")
        point = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), escaped)
        points[Path(os.fsdecode(point))] = options.startswith(b"rw")
    return points
