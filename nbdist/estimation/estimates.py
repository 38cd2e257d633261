"""Predict the peak of a training run before any launch."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import msgspec

from nbdist.errors import NbdistError
from nbdist.estimation.workload import Estimate, Peak, Workload
from nbdist.launching import LaunchOptions, parse_size
from nbdist.launching.resolution import DEFAULT_CPU_RANKS
from nbdist.launching.validation import check_options
from nbdist.machine.inventory import take_inventory
from nbdist.machine.visibility import visible_gpus
from nbdist.protocol.devices import DeviceChoice

TIME_LIMIT = 600


def estimate(
    model: str | os.PathLike[str],
    *,
    nproc: int | None = None,
    batch_size: int = 1,
    seq_len: int = 512,
    dtype: Literal["fp32", "fp16", "bf16"] = "fp32",
    lora_r: int | None = None,
    lora_targets: str | Sequence[str] = (),
    checkpointing: bool = False,
    quantize: Literal["4bit", "8bit"] | None = None,
    strategy: Literal["ddp", "fsdp"] = "ddp",
    gpu_memory: int | str | None = None,
    device: DeviceChoice = "auto",
) -> Estimate:
    """Predict one rank's peak for AdamW training, without loading any weights.

    `model` is a hub name, a folder or a config.json. `batch_size` is per rank. `device` says whose
    kernels to assume: a GPU's if one is visible or `gpu_memory` is given.
    """
    check_options(LaunchOptions(nproc=nproc, device=device))
    if gpu_memory is None:
        capacity = None
    else:
        capacity = _bytes(gpu_memory)
    gpus = 0
    if device != "cpu":
        gpus = _count_gpus()
    if isinstance(lora_targets, str):
        targets = lora_targets.split(",")
    else:
        targets = list(lora_targets)
    if device == "auto":
        device = "cuda" if gpus or capacity else "cpu"
    fields = {
        "model": os.path.expanduser(model),  # noqa: PTH111
        "nproc": nproc or gpus or DEFAULT_CPU_RANKS,
        "device": device,
        "batch_size": batch_size,
        "seq_len": seq_len,
        "dtype": dtype,
        "lora_r": lora_r,
        "lora_targets": [target.strip() for target in targets if target.strip()],
        "checkpointing": checkpointing,
        "quantize": quantize,
        "strategy": strategy,
    }
    workload = _checked(fields)
    return Estimate(workload, _simulate(workload), capacity)


def _bytes(size: int | str) -> int:
    count = 0
    if isinstance(size, str) or (type(size) is int and size > 0):
        count = parse_size(size)
    if count < 1:
        raise NbdistError(f"--gpu-memory must be a size such as 48GiB, not {size!r}.")
    return count


def _count_gpus() -> int:
    gpus = take_inventory(os.environ).gpus
    return visible_gpus(os.environ.get("CUDA_VISIBLE_DEVICES"), gpus).count


def _checked(fields: dict[str, object]) -> Workload:
    try:
        workload = msgspec.convert(fields, Workload)
    except msgspec.ValidationError as error:
        problem, _, name = str(error).rstrip("`").partition(" - at `$.")
        raise NbdistError(f"{name}={fields.get(name)!r} is not allowed: {problem}.") from None
    for name in ("batch_size", "seq_len", "lora_r"):
        if (value := getattr(workload, name)) is not None and value < 1:
            raise NbdistError(f"--{name.replace('_', '-')} must be 1 or more, not {value}.")
    if workload.lora_targets and not workload.lora_r:
        raise NbdistError("--lora-targets says where the adapters go, so add --lora-r too.")
    if workload.quantize and not workload.lora_r:
        raise NbdistError("Quantized weights cannot be trained, so add adapters with --lora-r.")
    looks_local = workload.model.endswith(".json") or workload.model.startswith(("/", "."))
    if looks_local and not os.path.exists(workload.model):  # noqa: PTH110
        raise NbdistError(
            f"There is no {workload.model}; give a hub name, a model's folder or its config.json."
        )
    return workload


def _simulate(workload: Workload) -> Peak:
    with tempfile.TemporaryDirectory(prefix="nbdist-") as folder:
        answer = Path(folder, "answer.json")
        try:
            process = subprocess.run(
                [sys.executable, "-m", "nbdist.estimation.simulation", str(answer)],
                input=msgspec.json.encode(workload),
                capture_output=True,
                env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
                timeout=TIME_LIMIT,
            )
        except subprocess.TimeoutExpired:
            raise NbdistError(
                f"The estimate of {workload.model} took over {TIME_LIMIT} s; if the hub is out "
                "of reach, give the model's config.json."
            ) from None
        if not answer.exists():
            last_line = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise NbdistError(
                f"{workload.model} does not train on fake tensors "
                f"({last_line or f'exit status {process.returncode}'}); "
                "bisect the real run instead."
            )
        found: Peak | str = msgspec.json.decode(answer.read_bytes(), type=Peak | str)
    if isinstance(found, str):
        raise NbdistError(found)
    return found
