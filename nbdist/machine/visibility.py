"""CUDA_VISIBLE_DEVICES, read as the driver and torch read it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from nbdist.protocol.records import Gpu

_WAYS_TO_SAY_NONE = ("", "-1", "NoDevFiles")  # the last is Slurm's


@dataclass(frozen=True)
class Visibility:
    value: str | None
    gpus: tuple[Gpu, ...] = ()  # cuda:0 first
    instances: int = 0  # MIG instances, which NVML does not list among the GPUs
    problem: str | None = None  # why the list stops short of what was written

    @property
    def count(self) -> int:
        return len(self.gpus) + self.instances

    @property
    def hidden_on_purpose(self) -> bool:
        return self.value is not None and self.value.strip() in _WAYS_TO_SAY_NONE


def visible_gpus(value: str | None, gpus: Sequence[Gpu]) -> Visibility:
    # NVML lists the GPUs that a cgroup denies us, while CUDA leaves them out of its numbering.
    gpus = [gpu for gpu in gpus if "Permission" not in gpu.unavailable.get("uuid", "")]
    if value is None:
        return Visibility(None, tuple(gpus))
    if value.strip() in _WAYS_TO_SAY_NONE:
        return Visibility(value, problem="that hides every GPU")
    entries = value.rstrip(",").split(",")
    if value.startswith("MIG-") and gpus:
        return Visibility(value, instances=len({e for e in entries if e.startswith("MIG-")}))
    if value.startswith("GPU-"):
        find = _by_uuid
    else:
        find = _by_index
    chosen: list[Gpu] = []
    for entry in entries:
        found = find(entry, gpus)
        if isinstance(found, str):
            return Visibility(value, tuple(chosen), problem=f"{found}, and the list ends there")
        if found in chosen:
            return Visibility(value, problem=f"it names GPU {found.index} twice, which hides all")
        chosen.append(found)
    return Visibility(value, tuple(chosen))


def _by_index(entry: str, gpus: Sequence[Gpu]) -> Gpu | str:
    digits = re.match(r"\s*([-+]?[0-9]{1,18})", entry)  # as strtoul: "1gpu" is 1
    if not digits:
        return f"{entry!r} is not a GPU's number"
    index = int(digits[1])
    if 0 <= index < len(gpus):
        return gpus[index]
    return f"there is no GPU {index}"


def _by_uuid(entry: str, gpus: Sequence[Gpu]) -> Gpu | str:
    found = [gpu for gpu in gpus if entry.startswith("GPU-") and (gpu.uuid or "").startswith(entry)]
    if len(found) == 1:
        return found[0]
    if found:
        matches = "several GPUs"
    else:
        matches = "no GPU"
    return f"{entry!r} begins the UUID of {matches}"
