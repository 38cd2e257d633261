"""The host's side of a launch: its port and address, and room in memory and on disk."""

from collections.abc import Iterator

from nbdist.common.units import size
from nbdist.diagnose.causes import CAUSES
from nbdist.diagnose.doctor.readings import Readings
from nbdist.machine.host import Room
from nbdist.protocol.verdict import Verdict

_MIB = 2**20
# The least that a rank needs before it has loaded anything, not what a real run needs.
_HOST_MEMORY_PER_RANK = {"cpu": 100 * _MIB, "cuda": 512 * _MIB}
_SHARED_MEMORY_PER_NCCL_RANK = 64 * _MIB
_SHARED_MEMORY = 8 * _MIB
_DISK = 256 * _MIB


def port(readings: Readings) -> Iterator[Verdict]:
    holder = readings.port
    if holder is None or holder.pid in readings.own.pids:
        return
    who = None
    if holder.pid:
        who = f"pid {holder.pid} ({holder.command or 'ended'})"
    yield Verdict(
        outcome="failed",
        cause="port-in-use",
        summary=f"Port {holder.port} is already in use.",
        evidence=[f"{who or 'A process that cannot be seen from here'} holds port {holder.port}"],
        fixes=[
            "Leave the port out of the command, and nbdist picks a free one.",
            *CAUSES["port-in-use"].fixes,
        ],
    )


def master_address(readings: Readings) -> Iterator[Verdict]:
    address, rendezvous = readings.address, readings.spec.rendezvous
    if address is None:
        return
    # Other backends elect the master, so that no machine knows beforehand whether it is the one.
    static = rendezvous.backend == "static"
    master = rendezvous.machines == 1 or (static and rendezvous.machine_rank == 0)
    if not address.numbers:
        problem = "does not resolve"
    elif master and not address.here:
        problem = "is not an address of this machine, which is the master"
    elif static and not master and address.loopback:
        problem = "resolves to this machine, which is not the master"
    else:
        return
    yield Verdict(
        outcome="failed",
        cause="rendezvous-failed",
        confidence="likely" if address.numbers else "proven",  # it may be forwarded
        summary=f"The master address {address.name} {problem}.",
        evidence=[f"{address.name} resolves to {', '.join(address.numbers) or 'nothing'} here"],
        fixes=["Give 127.0.0.1 for one machine, and for several an address of the first one."],
    )


def shared_memory(readings: Readings) -> Iterator[Verdict]:
    room, spec = readings.host.shared_memory, readings.spec
    if room is None:
        return
    nccl = spec.device == "cuda" and spec.nproc > 1
    if room.free < _SHARED_MEMORY or (
        nccl and room.total < spec.nproc * _SHARED_MEMORY_PER_NCCL_RANK
    ):
        summary = "/dev/shm has little space for DataLoader workers' batches and NCCL's buffers."
        yield _short_of("shm-exhausted", summary, room)


def host_memory(readings: Readings) -> Iterator[Verdict]:
    room, spec = readings.host.memory, readings.spec
    needed = spec.nproc * _HOST_MEMORY_PER_RANK[spec.device]
    if room.free + readings.own.resident < needed:
        summary = f"The ranks need at least {size(needed)} of host memory, and less is free."
        yield _short_of("host-oom", summary, room)


def disks(readings: Readings) -> Iterator[Verdict]:
    for room in readings.host.disks:
        if room.free < _DISK:
            yield _short_of("disk-full", f"The disk of {room.place} is nearly full.", room)


def describe_room(room: Room) -> str:
    return f"{size(room.free)} of {size(room.total)} free in {room.place}"


def _short_of(cause: str, summary: str, room: Room) -> Verdict:
    return Verdict(
        outcome="suspect",
        cause=cause,
        confidence="likely",
        summary=summary,
        evidence=[describe_room(room)],
        fixes=list(CAUSES[cause].fixes),
    )
