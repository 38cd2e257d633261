"""GPUs or CPU: the choice, and the reasons why a launch on GPUs cannot start."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from nbdist.launching.parsed_command import ParsedCommand
from nbdist.launching.spec import LaunchSpec
from nbdist.machine.interpreter import Interpreter, TorchBuild, torch_build
from nbdist.machine.inventory import Inventory, take_inventory
from nbdist.machine.visibility import Visibility, visible_gpus
from nbdist.protocol.devices import DeviceKind
from nbdist.protocol.verdict import Verdict

OR_SHARE = "Or pass `--share-gpu` to put several ranks on a GPU, which is slow."
_OR_CPU = "Or pass --device cpu to run the ranks on the CPU."


@dataclass(frozen=True)
class Hardware:
    """The GPUs, as the ranks of one launch would find them."""

    interpreter: Interpreter
    torch: TorchBuild
    inventory: Inventory
    visible: Visibility


def survey(interpreter: Interpreter, env: Mapping[str, str], *, cpu_chosen: bool) -> Hardware:
    if cpu_chosen:
        inventory = Inventory()  # no wait for a broken driver
    else:
        inventory = take_inventory(env)
    visible = visible_gpus(env.get("CUDA_VISIBLE_DEVICES"), inventory.gpus)
    return Hardware(interpreter, torch_build(interpreter), inventory, visible)


def choose_device(request: ParsedCommand, hardware: Hardware) -> DeviceKind:
    if request.device != "auto":
        return request.device
    if hardware.visible.hidden_on_purpose:
        return "cpu"
    if hardware.inventory.gpus and hardware.torch.cuda:
        return "cuda"
    if reason := _why_cpu(hardware):
        request.notices.append(f"The ranks run on the CPU: {reason}.")
    return "cpu"


def _why_cpu(hardware: Hardware) -> str | None:
    if hardware.inventory.error:
        return f"the NVIDIA driver does not start ({hardware.inventory.error})"
    if hardware.torch.hip:
        return "nbdist counts only NVIDIA GPUs, so for AMD ones pass, say, --device cuda -n 2"
    if hardware.inventory.gpus:
        return f"torch {hardware.torch.version} is a CPU-only build, and cannot use the GPUs here"
    if hardware.visible.value:
        return f"CUDA_VISIBLE_DEVICES={hardware.visible.value} is set, but there is no GPU here"
    return None


def refusals(spec: LaunchSpec, hardware: Hardware) -> list[Verdict]:
    if spec.device == "cpu" or hardware.torch.hip:
        return []
    return list(gpu_obstacles(spec.shared_gpus or spec.nproc, hardware))


def gpu_obstacles(nproc: int, hardware: Hardware) -> Iterator[Verdict]:
    """Whatever keeps this many ranks from having a GPU each, the deepest first."""
    inventory, visible = hardware.inventory, hardware.visible
    if inventory.error:
        yield _broken_driver(inventory)
    elif not inventory.gpus:
        yield _no_gpu(inventory)
    elif not visible.count:
        yield _all_hidden(hardware)
    elif nproc > visible.count:
        yield _too_many_ranks(nproc, hardware)
    if inventory.gpus and not hardware.torch.cuda:
        yield _cpu_build(hardware)


def _broken_driver(inventory: Inventory) -> Verdict:
    return Verdict(
        outcome="failed",
        cause="driver-unavailable",
        summary="The NVIDIA driver does not start, so no process can use a GPU.",
        evidence=[f"In a fresh process, {inventory.error}"],
        fixes=[
            "Reload the driver, reboot, or restart the container, until nvidia-smi works.",
            _OR_CPU,
        ],
    )


def _no_gpu(inventory: Inventory) -> Verdict:
    absent = "The driver's library, libnvidia-ml.so.1, is not installed"
    return Verdict(
        outcome="failed",
        cause="no-gpu-visible",
        summary="The launch asks for CUDA, but this machine shows no GPU.",
        evidence=["NVML counts 0 GPUs" if inventory.driver else absent],
        fixes=["Use a machine with GPUs, and start a container with --gpus all.", _OR_CPU],
    )


def _all_hidden(hardware: Hardware) -> Verdict:
    valid = ",".join(str(gpu.index) for gpu in hardware.inventory.gpus)
    return Verdict(
        outcome="failed",
        cause="no-gpu-visible",
        summary=f"CUDA_VISIBLE_DEVICES={hardware.visible.value!r} leaves no GPU visible.",
        evidence=visibility_evidence(hardware),
        fixes=[f"Unset CUDA_VISIBLE_DEVICES, or choose its value from {valid}.", _OR_CPU],
    )


def _too_many_ranks(nproc: int, hardware: Hardware) -> Verdict:
    count, present = hardware.visible.count, len(hardware.inventory.gpus)
    widen = ""
    if present > count:
        widen = ", or list more GPUs in CUDA_VISIBLE_DEVICES"
    if count == 1:
        visible_text = "1 GPU is visible."
    else:
        visible_text = f"{count} GPUs are visible."
    return Verdict(
        outcome="failed",
        cause="too-many-ranks",
        ranks=list(range(count, nproc)),
        summary=f"{nproc} ranks need a GPU each, but only {visible_text}",
        evidence=visibility_evidence(hardware),
        fixes=[f"Launch with -n {count}{widen}.", OR_SHARE, _OR_CPU],
    )


def _cpu_build(hardware: Hardware) -> Verdict:
    return Verdict(
        outcome="failed",
        cause="no-gpu-visible",
        summary=f"torch {hardware.torch.version} is a CPU-only build, so it cannot use the GPUs.",
        evidence=[
            f"torch.version.cuda is None for {hardware.interpreter.path}",
            _listing(hardware.inventory),
        ],
        fixes=["Install a CUDA build of torch in that environment.", _OR_CPU],
    )


def visibility_evidence(hardware: Hardware) -> list[str]:
    visible = hardware.visible
    if visible.value is None:
        setting = "is not set"
    else:
        setting = f"is {visible.value!r}"
    problem = ""
    if visible.problem:
        problem = f": {visible.problem}"
    return [_listing(hardware.inventory), f"CUDA_VISIBLE_DEVICES {setting}{problem}"]


def _listing(inventory: Inventory) -> str:
    names = (f"GPU {gpu.index} ({gpu.name or 'unreadable'})" for gpu in inventory.gpus)
    return f"NVML lists {', '.join(names)}"
