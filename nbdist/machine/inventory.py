"""The machine's GPUs, read in a fresh process with a time limit: a broken driver can hang."""

import ctypes
import os
import sys
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from nbdist.machine.isolated import NoAnswer, ask_fresh_process
from nbdist.machine.processes import with_kernel_named
from nbdist.protocol.records import Gpu, Record

LIBRARY = "libnvidia-ml.so.1"
# Without persistence mode, a healthy driver takes a second or two for each GPU.
TIME_LIMIT = 20.0


class GpuTraits(Record, frozen=True):
    capability: tuple[int, int] | None = None
    compute_mode: str | None = None  # "default", "exclusive" or "prohibited"


class Inventory(Record, frozen=True):
    """With no driver installed, every field is empty."""

    gpus: tuple[Gpu, ...] = ()
    traits: tuple[GpuTraits, ...] = ()  # by GPU index
    driver: str | None = None
    cuda: tuple[int, int] | None = None  # the newest CUDA that the driver supports
    error: str | None = None  # a driver is installed, and does not start


def take_inventory(env: Mapping[str, str]) -> Inventory:
    if not _has_library(env):
        return Inventory()
    ours = {**os.environ, "LD_LIBRARY_PATH": env.get("LD_LIBRARY_PATH", "")}
    try:
        inventory = ask_fresh_process(
            sys.executable, ours, "nvml_probe.read_inventory", Inventory, TIME_LIMIT
        )
    except NoAnswer as silence:
        return Inventory(error=f"NVML {silence}")
    return replace(inventory, gpus=with_kernel_named(inventory.gpus))


def _has_library(env: Mapping[str, str]) -> bool:
    # This process's loader has not seen changes to LD_LIBRARY_PATH since it started.
    folders = filter(None, env.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    if any(os.path.exists(Path(folder, LIBRARY)) for folder in folders):  # noqa: PTH110
        return True
    try:
        ctypes.CDLL(LIBRARY)  # loading it does not yet call the driver
    except OSError:
        return False
    return True
