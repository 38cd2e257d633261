"""A machine as one launch would find it: its GPUs, its software and its copy of the script."""

import hashlib
import re
import socket
from importlib.metadata import distributions
from pathlib import Path

import psutil

from nbdist.errors import NbdistError
from nbdist.launching.devices import Hardware, gpu_obstacles, survey
from nbdist.machine.addresses import is_loopback
from nbdist.machine.interpreter import Interpreter, inspect_interpreter
from nbdist.machine.packages import MAIN
from nbdist.protocol import commands as cmd
from nbdist.protocol.nodes import SCRIPT, Survey, Surveyed
from nbdist.protocol.program import Program

_LIBRARIES = (*MAIN, "deepspeed", "nvidia-nccl-cu12", "nvidia-nccl-cu13")
_OF_NCCL = ("NCCL_", "TORCH_NCCL_")


def describe_machine(
    order: Survey, python: cmd.Interpreter, store: tuple[str, int] | None
) -> Surveyed:
    if order.program.kind == "module":
        package = [order.program.target.partition(".")[0]]
    else:
        package = []
    interpreter = inspect_interpreter(python.python, python.env, *package)
    for name in ("nbdist", "torch"):
        if name not in interpreter.packages:
            raise NbdistError(f"{name} is not installed for {python.python}: install it there.")
    hardware = survey(interpreter, python.env, cpu_chosen=order.cpu_chosen)
    usable = hardware.torch.cuda and not hardware.visible.hidden_on_purpose
    facts = _versions(hardware)
    facts |= {name: value for name, value in python.env.items() if name.startswith(_OF_NCCL)}
    if usable and hardware.visible.count:
        facts["the number of visible GPUs"] = str(hardware.visible.count)
    if digest := _digest(order.program, Path(python.cwd), interpreter):
        facts[SCRIPT] = digest
    if hardware.torch.hip:
        obstacle = None
    else:
        obstacle = next(gpu_obstacles(order.nproc or 1, hardware), None)
    return Surveyed(
        gpus=hardware.visible.count if usable else 0,
        obstacle=obstacle,
        occupant=_occupant(hardware, order.nproc),
        facts=facts,
        addresses=tuple(number for number in _interfaces() if not is_loopback(number)),
        store=store,
    )


def _versions(hardware: Hardware) -> dict[str, str]:
    path = hardware.interpreter.search_path
    found = {
        name: distribution.version
        for name in _LIBRARIES
        for distribution in list(distributions(name=name, path=path))[:1]
    }
    if python := re.search(r"python(3\.\d+)", " ".join(path)):
        found["Python"] = python[1]
    if hardware.inventory.driver:
        found["the NVIDIA driver"] = hardware.inventory.driver
    return found | {"torch": hardware.torch.version}


def _digest(program: Program, cwd: Path, interpreter: Interpreter) -> str | None:
    if program.kind == "script":
        target = cwd / program.target
        if not target.exists():
            raise NbdistError(
                f"There is no {program.target} in {cwd}: copy the project to the notebook's "
                "path, or run the node's line in the project's folder."
            )
    elif program.kind == "module":
        package, *parts = program.target.split(".")
        root = cwd / package
        if not root.is_dir():
            root = Path(interpreter.packages.get(package) or root)
        target = Path(root, *parts)
    else:
        return None
    files = (target, Path(f"{target}.py"), target / "__main__.py")
    file = next(filter(Path.is_file, files), None)
    if not file:
        return None
    return f"SHA-256 {hashlib.sha256(file.read_bytes()).hexdigest()[:12]}"


def _occupant(hardware: Hardware, nproc: int | None) -> str | None:
    held = (
        (gpu, process) for gpu in hardware.visible.gpus[:nproc] for process in gpu.processes or ()
    )
    return next((f"GPU {gpu.index} is in use by pid {process.pid}" for gpu, process in held), None)


def interface_of(address: str) -> str | None:
    return _interfaces().get(address)


def _interfaces() -> dict[str, str]:
    return {
        entry.address.partition("%")[0]: name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    }
