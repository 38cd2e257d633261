"""Can this torch, through this driver, run on these GPUs?"""

import re
from collections.abc import Iterator

from nbdist.diagnose.causes import CAUSES
from nbdist.diagnose.doctor.readings import Readings
from nbdist.launching.devices import gpu_obstacles, visibility_evidence
from nbdist.machine.cuda import NO_DEVICE
from nbdist.protocol.records import Gpu
from nbdist.protocol.verdict import Verdict

_FIRST_WITH_BF16 = (8, 0)
_CUDA_FIXES = {
    None: "Reload the driver. A container needs NVIDIA_DRIVER_CAPABILITIES=compute,utility.",
    34: "Take CUDA's stubs folder out of LD_LIBRARY_PATH: its libcuda is only for linking.",
    802: "Start the nvidia-fabricmanager service of the driver's own version.",
    803: "Reboot: the driver's library and its kernel module are of different versions.",
    804: "Remove the cuda-compat package or folder: these GPUs have no forward compatibility.",
    999: "Reload the nvidia_uvm kernel module, restart the container, or reboot.",
}


def gpus_in_use(readings: Readings) -> tuple[Gpu, ...]:
    """Rank 0's first."""
    return readings.hardware.visible.gpus[: readings.gpus_wanted]


def obstacles(readings: Readings) -> Iterator[Verdict]:
    if readings.gpus_wanted:
        yield from gpu_obstacles(readings.gpus_wanted, readings.hardware)


def shortened_list(readings: Readings) -> Iterator[Verdict]:
    """CUDA_VISIBLE_DEVICES leaves enough GPUs for the launch, and yet fewer than it names."""
    visible = readings.hardware.visible
    if visible.problem and 0 < readings.gpus_wanted <= visible.count:
        yield Verdict(
            outcome="suspect",
            cause="no-gpu-visible",
            summary=f"Only the first {visible.count} of the entries in CUDA_VISIBLE_DEVICES count.",
            evidence=visibility_evidence(readings.hardware),
            fixes=["List only GPUs that exist, each once, with commas between them."],
        )


def cuda_start(readings: Readings) -> Iterator[Verdict]:
    cuda, hardware = readings.cuda, readings.hardware
    if cuda.error and not (cuda.code == NO_DEVICE and not hardware.visible.count):
        fix = _CUDA_FIXES.get(cuda.code)
        yield Verdict(
            outcome="failed",
            cause="driver-unavailable",
            summary="The driver lists the GPUs, but CUDA does not start.",
            evidence=[f"In a fresh process, {cuda.error}", f"Driver {hardware.inventory.driver}"],
            fixes=[fix] if fix else list(CAUSES["driver-unavailable"].fixes),
        )


def old_driver(readings: Readings) -> Iterator[Verdict]:
    """Within one major version of CUDA, an older driver runs a newer build."""
    torch, inventory = readings.hardware.torch, readings.hardware.inventory
    supported = readings.cuda.version or inventory.cuda
    if not (readings.gpus_wanted and torch.cuda and supported):
        return
    if int(torch.cuda.partition(".")[0]) > supported[0]:
        yield Verdict(
            outcome="failed",
            cause="driver-unavailable",
            summary=f"The driver is too old for torch {torch.version}.",
            evidence=[
                f"torch was built for CUDA {torch.cuda}",
                f"Driver {inventory.driver} supports up to CUDA {_dotted(supported)}",
            ],
            fixes=[f"Install a torch built for CUDA {supported[0]}, or update the driver."],
        )


def lost_gpus(readings: Readings) -> Iterator[Verdict]:
    """One lost GPU often stops CUDA on all of them, so those that are not in use count too."""
    if not readings.gpus_wanted:
        return
    for gpu in readings.hardware.inventory.gpus:
        if reasons := [why for why in gpu.unavailable.values() if re.search("lost|restart", why)]:
            yield Verdict(
                outcome="failed" if gpu in gpus_in_use(readings) else "suspect",
                cause="gpu-hardware-fault",
                summary=f"GPU {gpu.index} no longer answers the driver.",
                evidence=[f"NVML says of GPU {gpu.index}: {reasons[0]}"],
                fixes=list(CAUSES["gpu-hardware-fault"].fixes),
            )


def architecture(readings: Readings) -> Iterator[Verdict]:
    built = readings.torch.architectures
    unfit = [
        (gpu, capability)
        for gpu, capability in _capabilities(readings)
        if built and not any(_runs_on(flag, capability) for flag in built)
    ]
    if unfit:
        yield Verdict(
            outcome="failed",
            cause="arch-unsupported",
            summary=f"torch {readings.hardware.torch.version} has no code for {unfit[0][0].name}.",
            evidence=[*_capability_lines(unfit), f"torch was built for {' '.join(built)}"],
            fixes=[f"Install a torch build that includes sm_{unfit[0][1][0]}{unfit[0][1][1]}."],
        )


def bf16(readings: Readings) -> Iterator[Verdict]:
    old = [pair for pair in _capabilities(readings) if pair[1] < _FIRST_WITH_BF16]
    if old and (request := _bf16_request(readings)):
        yield Verdict(
            outcome="suspect",
            cause="arch-unsupported",
            confidence="likely",
            summary=f"The run asks for bf16, which {old[0][0].name} can only emulate or refuse.",
            evidence=[request, *_capability_lines(old), "bf16 needs compute capability 8.0"],
            fixes=["Use fp16 on these GPUs."],
        )


def _capabilities(readings: Readings) -> Iterator[tuple[Gpu, tuple[int, int]]]:
    for gpu in gpus_in_use(readings):
        if capability := readings.hardware.inventory.traits[gpu.index].capability:
            yield gpu, capability


def _capability_lines(gpus: list[tuple[Gpu, tuple[int, int]]]) -> list[str]:
    return [f"GPU {gpu.index} has compute capability {_dotted(number)}" for gpu, number in gpus]


def _runs_on(flag: str, capability: tuple[int, int]) -> bool:
    """Machine code runs on later GPUs of its own major version, and PTX on all later ones."""
    match = re.fullmatch(r"(sm|compute)_([0-9]+)([0-9])([a-z]?)", flag)
    if not match:
        return True  # a kind that we do not know proves nothing
    built = int(match[2]), int(match[3])
    if match[4] == "a":
        return built == capability
    return built <= capability and (match[1] == "compute" or built[0] == capability[0])


def _bf16_request(readings: Readings) -> str | None:
    if readings.spec.env.get("ACCELERATE_MIXED_PRECISION") == "bf16":
        return "accelerate's mixed_precision is bf16"
    arguments = " ".join(readings.spec.program.args)
    pattern = r"--bf16(?![\w-]|[ =](?:false|0|no)\b)|--[\w-]+[ =](?:bf16|bfloat16)\b"
    if match := re.search(pattern, arguments, re.IGNORECASE):
        return f"The command has {match[0]}"
    if not readings.source.bf16:
        return None
    return "The script turns bf16 on"


def _dotted(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"
