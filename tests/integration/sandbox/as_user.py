"""Run by root: `as_user.py LEVEL [SOURCE:TARGET...] -- COMMAND` runs COMMAND without privileges.

It binds each SOURCE on its TARGET in a mount namespace of its own. For the level `landlock`, a
seccomp filter forbids namespaces, as Docker's does; for `hooks`, it forbids Landlock too.
"""

import ctypes
import errno
import os
import platform
import struct
import sys
from pathlib import Path

import nbdist
from nbdist.machine import namespaces as ns
from nbdist.machine.syscalls import call

USER, OTHER_GROUP = 54321, 54322

UNSHARE = {"x86_64": 272, "aarch64": 97}
LANDLOCK_CREATE_RULESET = 444


def open_the_way_to(folders):
    """Python may lie in root's home. Show a folder like that with only what is needed of it."""
    closed = {}
    for folder in folders:
        for above in folder.parents:
            if not above.stat().st_mode & 0o001:
                closed.setdefault(above, set()).add(folder.relative_to(above).parts[0])
    for above, names in sorted(closed.items()):
        hidden = os.open(above, os.O_PATH)
        ns.mount("tmpfs", above, 0, "tmpfs", "mode=755")
        for name in names:
            (above / name).mkdir()
            ns.mount(f"/proc/self/fd/{hidden}/{name}", above / name, ns.BIND | ns.RECURSIVE)


def forbid(numbers):
    load_number, if_equal, answer = 0x20, 0x15, 0x06
    refuse, allow = 0x50000 | errno.EPERM, 0x7FFF0000
    steps = [(load_number, 0, 0, 0)]
    for number in numbers:
        steps += [(if_equal, 0, 1, number), (answer, 0, 0, refuse)]
    steps.append((answer, 0, 0, allow))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    set_seccomp, with_filter = 22, 2
    call("prctl", set_seccomp, with_filter, struct.pack("HP", len(steps), ctypes.addressof(code)))


def main(level, *words):
    binds, command = words[: words.index("--")], words[words.index("--") + 1 :]
    ns.unshare(ns.NEW_MOUNTS)
    ns.mount("", Path("/"), ns.PRIVATE | ns.RECURSIVE)
    needed = [sys.prefix, sys.base_prefix, Path(nbdist.__file__).parent]
    needed += filter(os.path.isdir, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    open_the_way_to([Path(folder).resolve() for folder in needed])
    for source, target in (bind.split(":") for bind in binds):
        ns.mount(source, Path(target), ns.BIND)
    os.chdir(Path.cwd())
    unshare = UNSHARE[platform.machine()]
    forbid({"landlock": [unshare], "hooks": [unshare, LANDLOCK_CREATE_RULESET]}.get(level, []))
    os.setgroups([OTHER_GROUP])
    os.setgid(USER)
    os.setuid(USER)
    os.execv(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
