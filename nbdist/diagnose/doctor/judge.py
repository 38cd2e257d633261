"""From readings to findings, and from findings to one verdict. Nothing here touches the machine."""

from collections.abc import Iterable, Iterator

import msgspec

from nbdist.common.wording import counted
from nbdist.diagnose.doctor import driver, host, occupancy, software
from nbdist.diagnose.doctor.readings import Readings
from nbdist.protocol.verdict import Verdict

_CHECKS = (
    driver.lost_gpus,
    driver.cuda_start,
    driver.old_driver,
    driver.obstacles,
    driver.shortened_list,
    driver.architecture,
    driver.bf16,
    occupancy.compute_mode,
    occupancy.busy_gpus,
    software.torch_import,
    software.import_problems,
    software.missing_names,
    software.requirements,
    host.port,
    host.master_address,
    host.host_memory,
    host.shared_memory,
    host.disks,
)
# Fixing a later one is of no use while an earlier one remains. Other causes keep the order above.
_DEEPEST_FIRST = ("gpu-hardware-fault", "driver-unavailable", "no-gpu-visible")


def findings(readings: Readings) -> list[Verdict]:
    """What stops the launch comes before what may only trouble it, and the deepest first."""
    return sorted((found for check in _CHECKS for found in check(readings)), key=_depth)


def conclude(readings: Readings, found: list[Verdict], remarks: Iterable[str] = ()) -> Verdict:
    if found:
        return msgspec.structs.replace(
            found[0], evidence=[*found[0].evidence, *remarks], also=found[1:]
        )
    spec = readings.spec
    ranks = counted(spec.nproc, "rank")
    device = "CUDA" if spec.device == "cuda" else "the CPU"
    return Verdict(
        outcome="ok",
        summary=f"This machine is ready for {ranks} on {device}.",
        evidence=[*_what_was_seen(readings), *remarks],
    )


def _depth(finding: Verdict) -> tuple[bool, int]:
    deep = _DEEPEST_FIRST
    if finding.cause in deep:
        place = deep.index(finding.cause)
    else:
        place = len(deep)
    return finding.outcome == "suspect", place


def _what_was_seen(readings: Readings) -> Iterator[str]:
    inventory, spec, rooms = readings.hardware.inventory, readings.spec, readings.host
    if inventory.driver:
        yield f"NVIDIA driver {inventory.driver}"
    if not inventory.gpus:
        if spec.cpu_chosen:
            yield "GPUs are not checked for a run on the CPU"
        else:
            yield "No NVIDIA GPU"
    yield from (occupancy.describe_gpu(gpu, readings) for gpu in inventory.gpus)
    versions = software.describe_versions(readings.packages)
    yield versions or f"torch {readings.hardware.torch.version}"
    yield from software.describe_imports(readings)
    if names := {use.name for use in readings.source.uses}:
        yield f"Every torch name that the script uses exists ({len(names)} checked)"
    if spec.master_port and spec.rendezvous.machine_rank == 0:
        if readings.port:
            yield f"Port {spec.master_port} is held by our own ranks"
        else:
            yield f"Port {spec.master_port} is free"
    yield f"Host memory: {host.describe_room(rooms.memory)}"
    yield from map(host.describe_room, filter(None, (rooms.shared_memory, *rooms.disks)))
    yield from spec.notices
