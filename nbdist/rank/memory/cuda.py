"""The CUDA allocator: its limit, its figures and its history. Nothing here starts CUDA."""

import os
import pickle
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from nbdist.common.units import size
from nbdist.errors import NbdistError
from nbdist.protocol.events import Notice
from nbdist.protocol.memory import Allocator
from nbdist.protocol.trials import LEFT_TO_OTHERS
from nbdist.rank.core.runtime import Runtime
from nbdist.rank.introspect.cuda import gpus_in_use, started_cuda, uuid_of
from nbdist.rank.introspect.frames import raised_in

FEATURE = "Limiting and tracking GPU memory"
HISTORY = 100_000  # allocations that a snapshot remembers

_KEEP_WORKSPACES = "TORCH_CUBLAS_WORKSPACE_CACHE"
_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


def statistics(index: int, key: str) -> dict[str, int]:
    stats = sys.modules["torch.cuda"].memory_stats_as_nested_dict(index)
    return dict(stats[key]["all"])


def read_allocator() -> Allocator | None:
    if not (gpus := gpus_in_use()):
        return None
    keys = ("allocated_bytes", "reserved_bytes", "inactive_split_bytes", "requested_bytes")
    allocated, reserved, split, requested = (statistics(gpus[0], key)["current"] for key in keys)
    expandable = any("expandable_segments:True" in os.getenv(name, "") for name in _SETTINGS)
    rounding = 0
    if requested:  # cudaMallocAsync does not count it
        rounding = max(0, allocated - requested)
    return Allocator(uuid_of(gpus[0]), allocated, reserved, split, expandable, rounding)


def reset_peaks() -> None:
    for index in gpus_in_use():
        sys.modules["torch.cuda"].reset_peak_memory_stats(index)


def empty_cache() -> None:
    if cuda := started_cuda():
        cuda.empty_cache()


def dump_snapshot() -> bytes:
    """What `torch.cuda.memory._dump_snapshot` writes."""
    if (cuda := started_cuda()) is None:
        raise NbdistError("this rank has not used CUDA yet, so there is no snapshot.")
    return pickle.dumps(cuda.memory._snapshot())


def refusing_gpus(error: BaseException, local_rank: int) -> tuple[str, ...]:
    """The GPUs that a driver's `out of memory` may be about, the likeliest first."""
    cuda = sys.modules["torch.cuda"]
    for frame, _ in raised_in(error):
        if frame.f_globals is vars(cuda) and frame.f_code.co_name == "set_device":
            return (uuid_of(cuda._get_device_index(frame.f_locals["device"])),)
    in_order = sorted(range(cuda.device_count()), key=lambda index: index != local_rank)
    return tuple(map(uuid_of, gpus_in_use() or in_order))


def cublas_workspace() -> int:
    """What torch keeps in its allocator for each thread and stream that multiplies matrices."""
    torch = sys.modules["torch"]
    # Newer versions free it after each operator by default. Only their documentation shows that.
    documented = getattr(torch.backends.cuda, "blas_workspace_size", None).__doc__ or ""
    if _KEEP_WORKSPACES in documented and os.getenv(_KEEP_WORKSPACES) != "1":
        return 0
    if hasattr(torch._C, "_cuda_getCublasWorkspaceSize"):
        return int(torch._C._cuda_getCublasWorkspaceSize())
    hopper = torch.cuda.get_device_capability(gpus_in_use()[0]) == (9, 0)
    if hopper:
        default_setting = ":4096:8"
    else:
        default_setting = ":4096:2:16:8"
    setting = os.getenv("CUBLAS_WORKSPACE_CONFIG", default_setting)
    return sum(1024 * int(kib) * int(count) for kib, count in re.findall(r":(\d+):(\d+)", setting))


def room_on(index: int) -> int:
    """The most that torch's allocator could hold on a GPU where this process has a context."""
    cuda = sys.modules["torch.cuda"]
    return int(cuda.mem_get_info(index)[0] + cuda.memory_reserved(index))


def share_of(index: int) -> int:
    """What a trial may take of a GPU that others use. They may grow, and must not be starved."""
    room, total = room_on(index), sys.modules["torch.cuda"].mem_get_info(index)[1]
    return max(0, room - int(LEFT_TO_OTHERS * (total - room)))


def hold_to(limit: int | None, index: int) -> None:
    cuda = sys.modules["torch.cuda"]
    total = cuda.get_device_properties(index).total_memory
    with cuda.device(index):  # older versions of torch would leave this GPU current
        cuda.set_per_process_memory_fraction(
            min(1.0, (total if limit is None else limit) / total), index
        )


class DeviceSetup:
    """Prepares each GPU as the script takes it up. Limiting another would open a context there."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._prepared: set[int] = set()
        self._chosen: list[int] = []  # by `set_device`, which opens a context
        self.limit = runtime.plan.watch.memory_limit
        runtime.patch("torch.cuda", "set_device", self._choose, FEATURE)
        runtime.imports.when_imported("torch", self._await_cuda, FEATURE)

    def catch_up(self) -> None:
        """For scripts that name their GPU in every call, and never choose one."""
        for index in gpus_in_use():
            self._prepare(index)
        if (
            self._runtime.plan.watch.leave_room
            and "first_forward" not in self._runtime.stages.completed
        ):
            self._leave_room()

    def _leave_room(self) -> None:
        """At each stage until the first step, since NCCL and libraries take memory as they go."""
        asked = self._runtime.plan.watch.memory_limit
        for index in gpus_in_use()[:1] or self._chosen:
            if asked is None:
                self.limit = share_of(index)
            else:
                self.limit = min(asked, share_of(index))
            hold_to(self.limit, index)

    def _await_cuda(self, torch: ModuleType) -> None:
        torch.cuda._lazy_call(lambda: self._prepare(0) if torch.cuda.device_count() == 1 else None)

    def _choose(self, call: Callable[..., Any], /, device: Any) -> None:
        call(device)
        if not (isinstance(device, int) and device < 0):  # which chooses nothing
            self._chosen = [sys.modules["torch.cuda"].current_device()]
            self._prepare(self._chosen[0])

    def _prepare(self, index: int) -> None:
        if index in self._prepared or not self._runtime.connected:
            return
        self._prepared.add(index)
        cuda, watch = sys.modules["torch.cuda"], self._runtime.plan.watch
        try:
            if watch.memory_limit is not None:
                self._limit(cuda, index, watch.memory_limit)
            if watch.track_memory and len(self._prepared) == 1:
                cuda.memory._record_memory_history(stacks="python", max_entries=HISTORY)
        except RuntimeError as error:  # a full GPU, or an allocator without these features
            self._runtime.switch_off(FEATURE, error)

    def _limit(self, cuda: ModuleType, index: int, limit: int) -> None:
        total = cuda.get_device_properties(index).total_memory
        if limit > total:
            self._runtime.emit(Notice(f"--memory-limit is more than the GPU's {size(total)}."))
            return
        hold_to(limit, index)
