"""Processes of this machine: what they run, and which of them are nbdist's own."""

import contextlib
import os
import shlex
import sys
from collections.abc import Sequence, Set
from dataclasses import dataclass

import psutil
from msgspec.structs import replace

from nbdist.machine.open_files import descriptors_of
from nbdist.protocol.records import KERNEL, Gpu, GpuProcess

_NODE_MODULE = "nbdist.node.main"


@dataclass(frozen=True)
class OwnProcesses:
    """The nodes that this process has started, with their ranks and whatever those started."""

    pids: frozenset[int] = frozenset()
    resident: int = 0
    on_gpu: bool = False  # one of them has the driver open, perhaps under another pid in NVML


def own_processes(earlier: Set[int] = frozenset()) -> OwnProcesses:
    family: list[psutil.Process] = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if any(_NODE_MODULE in word for word in child.cmdline()):
                family += [child, *child.children(recursive=True)]
    return OwnProcesses(
        pids=frozenset(process.pid for process in family).union(earlier),
        resident=sum(map(_resident, family)),
        on_gpu=any(map(_uses_cuda, family)),
    )


def command_of(pid: int) -> str | None:
    try:
        process = psutil.Process(pid)
        program, *args = process.cmdline() or [process.name()]
    except psutil.Error:
        return None
    return " ".join([program.rpartition("/")[2], *map(shlex.quote, args)])[:200]


def with_kernel_named(gpus: Sequence[Gpu]) -> tuple[Gpu, ...]:
    """In a notebook's kernel, call this process by that name."""
    return tuple(
        replace(gpu, processes=tuple(map(_named, gpu.processes))) if gpu.processes else gpu
        for gpu in gpus
    )


def _named(process: GpuProcess) -> GpuProcess:
    # The command tells this process from one with the same pid on another machine.
    if process.pid != os.getpid() or process.command != command_of(process.pid):
        return process
    shell = None
    if "IPython" in sys.modules:
        shell = sys.modules["IPython"].get_ipython()
    if hasattr(shell, "kernel"):
        return replace(process, command=KERNEL)
    return process


def _resident(process: psutil.Process) -> int:
    try:
        return int(process.memory_info().rss)
    except psutil.Error:
        return 0


def _uses_cuda(process: psutil.Process) -> bool:
    """CUDA opens /dev/nvidia-uvm, and NVML alone, as in a node, does not."""
    return "/dev/nvidia-uvm" in descriptors_of(process.pid).values()
