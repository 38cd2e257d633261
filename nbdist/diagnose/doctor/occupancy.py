"""Who already holds the GPUs that the launch would use, and which ones are free."""

from collections.abc import Iterator

from nbdist.common.units import size
from nbdist.common.wording import counted, sentence
from nbdist.diagnose.doctor.driver import gpus_in_use
from nbdist.diagnose.doctor.readings import Readings
from nbdist.diagnose.shared.memory import describe_holder, name_holders, use_gpus, ways_to_free
from nbdist.protocol.devices import NEW_PROCESS_BYTES
from nbdist.protocol.records import Gpu, GpuProcess
from nbdist.protocol.verdict import Verdict

_BUSY_SHARE = 0.1
_BUSY_SHARE_WITHOUT_HOLDER = 0.25  # a desktop takes memory, and is no compute process


def busy_gpus(readings: Readings) -> Iterator[Verdict]:
    busy = {rank: gpu for rank, gpu in enumerate(gpus_in_use(readings)) if _is_busy(gpu, readings)}
    if not busy:
        return
    fullest = min(busy.values(), key=lambda gpu: gpu.free or 0)
    held, others = _held_by_others(fullest, readings), len(busy) - 1
    full = (fullest.free or 0) + _held_by_us(fullest, readings) < NEW_PROCESS_BYTES
    who = sentence(name_holders(_others(fullest, readings)))
    summary = f"{who} {size(held)} of GPU {fullest.index}"
    if others:
        summary += f", and much of {counted(others, 'more GPU')} is taken"
    yield Verdict(
        outcome="failed" if full else "suspect",
        cause="gpu-occupied",
        confidence="likely" if _numbers_may_differ(readings) else "proven",
        ranks=list(busy),
        summary=f"{summary}.",
        evidence=[describe_gpu(gpu, readings) for gpu in readings.hardware.inventory.gpus],
        fixes=_ways_out(list(busy.values()), readings),
    )


def compute_mode(readings: Readings) -> Iterator[Verdict]:
    for rank, gpu in enumerate(gpus_in_use(readings)):
        if _is_closed(gpu, readings):
            mode = _mode(gpu, readings)
            yield Verdict(
                outcome="failed",
                cause="gpu-occupied",
                ranks=[rank],
                summary=f"GPU {gpu.index} accepts no more processes: its compute mode is {mode}.",
                evidence=[describe_gpu(gpu, readings)],
                fixes=[
                    *_ways_out([gpu], readings),
                    f"An administrator can share it with `nvidia-smi -i {gpu.index} -c DEFAULT`.",
                ],
            )


def describe_gpu(gpu: Gpu, readings: Readings) -> str:
    if gpu.free is None or gpu.total is None:
        parts = [f"memory unavailable ({gpu.unavailable.get('free')})"]
    else:
        parts = [f"{size(gpu.free)} of {size(gpu.total)} free"]
    if (mode := _mode(gpu, readings)) not in (None, "default"):
        parts.append(f"compute mode {mode}")
    if gpu.processes is None:
        parts.append(f"processes unavailable ({gpu.unavailable.get('processes')})")
    parts += [_describe_process(process, readings) for process in gpu.processes or ()]
    return f"GPU {gpu.index} ({gpu.name or 'unreadable'}): {'; '.join(parts)}"


def _describe_process(process: GpuProcess, readings: Readings) -> str:
    ours = process.pid in readings.own.pids
    return describe_holder(process, "a rank of ours" if ours else process.command)


def _ways_out(taken: list[Gpu], readings: Readings) -> list[str]:
    free = [gpu.index for gpu in _free_gpus(readings)[: readings.gpus_wanted]]
    move = []
    if free:
        move = [use_gpus(free, by_bus=_numbers_may_differ(readings))]
    return [*move, *ways_to_free([p for gpu in taken for p in _others(gpu, readings)])]


def _numbers_may_differ(readings: Readings) -> bool:
    """By default CUDA numbers the fastest GPU first, while NVML goes by the bus."""
    return len({gpu.name for gpu in readings.hardware.inventory.gpus}) > 1


def _free_gpus(readings: Readings) -> list[Gpu]:
    """The visible ones first: the others may not be the user's to take."""
    hardware = readings.hardware
    hidden = [gpu for gpu in hardware.inventory.gpus if gpu not in hardware.visible.gpus]
    return [
        gpu
        for gpu in (*hardware.visible.gpus, *hidden)
        if gpu.free is not None and not _is_busy(gpu, readings) and not _is_closed(gpu, readings)
    ]


def _is_busy(gpu: Gpu, readings: Readings) -> bool:
    if _others(gpu, readings):
        share = _BUSY_SHARE
    else:
        share = _BUSY_SHARE_WITHOUT_HOLDER
    return gpu.total is not None and _held_by_others(gpu, readings) > share * gpu.total


def _is_closed(gpu: Gpu, readings: Readings) -> bool:
    mode, others = _mode(gpu, readings), _others(gpu, readings)
    # Under MPS, exclusive mode is the rule, and everybody enters through its server.
    shared = any("nvidia-cuda-mps" in (process.command or "") for process in others)
    several = bool(others or readings.spec.shared_gpus)
    return mode == "prohibited" or (mode == "exclusive" and several and not shared)


def _mode(gpu: Gpu, readings: Readings) -> str | None:
    return readings.hardware.inventory.traits[gpu.index].compute_mode


def _others(gpu: Gpu, readings: Readings) -> list[GpuProcess]:
    """In a container NVML may give the host's pids, so one that we cannot see may be ours."""
    own = readings.own
    return [
        process
        for process in gpu.processes or ()
        if process.pid not in own.pids and not (own.on_gpu and process.command is None)
    ]


def _held_by_us(gpu: Gpu, readings: Readings) -> int:
    others = _others(gpu, readings)
    ours = [process.used for process in gpu.processes or () if process not in others]
    if None in ours or (readings.own.on_gpu and not gpu.processes):
        return (gpu.used or 0) - sum(process.used or 0 for process in others)
    return sum(filter(None, ours))


def _held_by_others(gpu: Gpu, readings: Readings) -> int:
    return (gpu.used or 0) - _held_by_us(gpu, readings)
