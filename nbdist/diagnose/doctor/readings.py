"""All that the checks judge, and the one place that collects it."""

import os
from collections.abc import Set
from dataclasses import dataclass, field, replace
from pathlib import Path

from nbdist.launching import LaunchSpec
from nbdist.launching.devices import Hardware
from nbdist.launching.environment import inherited_environment
from nbdist.machine.cuda import CudaStart, try_cuda
from nbdist.machine.host import Host, read_host
from nbdist.machine.imports import CELL, ImportProblem, check_imports
from nbdist.machine.network import Address, PortHolder, is_bound, look_up, port_holder
from nbdist.machine.packages import Package, read_packages
from nbdist.machine.processes import OwnProcesses, own_processes
from nbdist.machine.script import Source, read_if_possible, read_source
from nbdist.machine.torch_probe import TorchImport, try_torch


@dataclass(frozen=True)
class Readings:
    spec: LaunchSpec
    hardware: Hardware
    host: Host
    packages: dict[str, Package] = field(default_factory=dict)
    cuda: CudaStart = field(default_factory=CudaStart)
    port: PortHolder | None = None
    own: OwnProcesses = field(default_factory=OwnProcesses)
    # Only the full check reads these.
    address: Address | None = None
    source: Source = field(default_factory=Source)
    import_problems: list[ImportProblem] | None = None
    torch: TorchImport = field(default_factory=TorchImport)

    @property
    def gpus_wanted(self) -> int:
        """It is 0 when the user chose the CPU, or the machine has no NVIDIA GPU at all."""
        spec, inventory = self.spec, self.hardware.inventory
        if spec.device == "cuda":
            if self.hardware.torch.hip:
                return 0
            return spec.shared_gpus or spec.nproc
        if not (inventory.gpus or inventory.error):
            return 0
        if spec.gpus_wanted is None:
            return max(1, self.hardware.visible.count)
        return spec.gpus_wanted


def launch_environment(spec: LaunchSpec) -> dict[str, str]:
    """Unlike the ranks' own, it does not hide the GPUs from a run that fell back to the CPU."""
    return inherited_environment(spec) | spec.env


def quick_readings(
    spec: LaunchSpec, hardware: Hardware, earlier: Set[int] = frozenset()
) -> Readings:
    """`earlier` are pids that were ours when `hardware` was read, and may have ended since."""
    env = launch_environment(spec)
    serves_port = None
    if spec.rendezvous.machine_rank == 0:
        serves_port = spec.master_port
    readings = Readings(
        spec=spec,
        hardware=hardware,
        host=read_host(spec.cwd, env),
        packages=read_packages(hardware.interpreter.search_path),
        port=port_holder(serves_port) if serves_port else None,
        # Last, so that it knows every process that the others have seen.
        own=own_processes(earlier),
    )
    if readings.gpus_wanted and hardware.torch.cuda and hardware.inventory.gpus:
        return replace(readings, cuda=try_cuda(_as_the_ranks_load_it(env)))
    return readings


def full_readings(spec: LaunchSpec, hardware: Hardware, ours: Set[int] = frozenset()) -> Readings:
    readings = _with_source(quick_readings(spec, hardware, ours))
    names = {use.name for use in readings.source.uses}
    port, rendezvous = spec.master_port, spec.rendezvous
    if port and not readings.port and rendezvous.machine_rank == 0 and is_bound(port):
        readings = replace(readings, port=PortHolder(port))
    return replace(
        readings,
        address=look_up(rendezvous.address) if rendezvous.address else None,
        torch=try_torch(spec.python, launch_environment(spec), names),
    )


def _as_the_ranks_load_it(env: dict[str, str]) -> dict[str, str]:
    """The probe runs in our interpreter, so it takes only the driver's variables from theirs."""
    prefixes = ("CUDA_", "LD_", "NVIDIA_")
    return os.environ | {name: value for name, value in env.items() if name.startswith(prefixes)}


def _with_source(readings: Readings) -> Readings:
    spec = readings.spec
    env, cwd = launch_environment(spec), Path(spec.cwd)
    if spec.program.kind == "cell":
        source = read_source(CELL, spec.program.target, cwd)
        problems = check_imports(spec.python, env, CELL, cwd, spec.program.target)
    elif script := _script_of(spec):
        root = cwd
        if spec.program.kind == "script":
            root = (cwd / script).parent
        source = read_source(script, read_if_possible(cwd / script), root)
        problems = check_imports(spec.python, env, str(cwd / script), root)
    else:
        return readings
    return replace(readings, source=source, import_problems=problems)


def _script_of(spec: LaunchSpec) -> str | None:
    """None for idle ranks, and for a module that is installed."""
    if spec.program.kind == "script":
        return spec.program.target
    if spec.program.kind == "module":
        stem = Path(spec.cwd).joinpath(*spec.program.target.split("."))
        for path in filter(Path.is_file, (Path(f"{stem}.py"), stem / "__main__.py")):
            return str(path)
    return None
