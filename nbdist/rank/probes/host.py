"""What an error has to do with the command line, the disks and the ports."""

import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from nbdist.protocol.evidence import BadUsage, FreeSpace, PortHolder
from nbdist.rank.probes.error_context import ErrorContext
from nbdist.rank.probes.rendezvous import listener_on
from nbdist.rank.probes.source import variables

_NO_SPACE = re.compile(r"space|quota|shared memory|StreamWriter|unexpected pos|iostream|/torch_")
_SHARED = re.compile(r"shared memory|/dev/shm|</torch_|Bus error")
_TAKEN = re.compile(r"address already in use|EADDRINUSE", re.IGNORECASE)


def bad_usage(context: ErrorContext) -> Iterator[BadUsage]:
    if frame := context.frame_of("/argparse.py", "error"):
        parser, message = variables(frame)["self"], variables(frame)["message"]
        yield BadUsage(message, " ".join(parser.format_usage().split())[:400])


def free_space(context: ErrorContext) -> Iterator[FreeSpace]:
    if not _NO_SPACE.search(context.message):
        return
    if _SHARED.search(context.message):
        paths = ["/dev/shm"]
    else:
        paths = [*_written_to(context), "."]
    usages = [(path, shutil.disk_usage(path)) for path in filter(None, map(_existing, paths))]
    for path, usage in sorted(usages, key=lambda entry: entry[1].free)[:1]:
        yield FreeSpace(path, usage.free, usage.total)


def _written_to(context: ErrorContext) -> Iterator[str]:
    locals_ = (value for frame, _ in context.frames[-3:] for value in variables(frame).values())
    for value in (getattr(context.error, "filename", None), *context.named.values(), *locals_):
        if type(value).__module__ == "_io":
            path = getattr(value, "name", None)
        else:
            path = value
        if isinstance(path, Path) or (isinstance(path, str) and "/" in path and len(path) < 256):
            yield str(path)


def _existing(path: str) -> str | None:
    """The nearest folder that there is."""
    whole = Path(path).absolute()
    return next((str(p) for p in (whole, *whole.parents) if os.path.isdir(p)), None)  # noqa: PTH112


def port_holder(context: ErrorContext) -> Iterator[PortHolder]:
    if not _TAKEN.search(context.message):
        return
    said = re.findall(r"(?:port: |\]:|\d:|', )(\d{2,5})\b", context.message)
    ends = (
        value[-1] if type(value) is tuple and value else value for value in context.named.values()
    )
    ports = [*map(int, said), *(n for n in ends if type(n) is int and 1024 <= n < 2**16)]
    for port in ports[:1]:
        from nbdist.machine import network  # it imports psutil

        holder = network.port_holder(port)
        yield PortHolder(port, listener_on(port), holder.pid if holder else None)
