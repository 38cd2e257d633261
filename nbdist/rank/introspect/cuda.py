"""Small questions to `torch.cuda`, none of which starts CUDA.

Features call these. The rest of `torch.cuda` is used only for the device and its streams
(`device.py`, `gpu_queue.py`, `core/side_stream.py`), the allocator (`memory/cuda.py`,
`trials/allocations.py`) and failures (`probes/cuda.py`).
"""

import sys
from types import ModuleType
from typing import Any


def started_cuda() -> ModuleType | None:
    """`torch.cuda`, if the script has already initialised it."""
    cuda = sys.modules.get("torch.cuda")
    is_initialized = getattr(cuda, "is_initialized", None)  # absent while torch is being imported
    if is_initialized is not None and is_initialized():
        return cuda
    return None


def cuda_is_started() -> bool:
    return started_cuda() is not None


def current_gpu() -> int | None:
    """The calling thread's current device."""
    if cuda := started_cuda():
        return int(cuda.current_device())
    return None


def gpus_in_use() -> list[int]:
    """The GPUs on which this process has memory, and so a context. The fullest comes first."""
    cuda = started_cuda()
    if cuda is None:
        return []
    reserved = {index: cuda.memory_reserved(index) for index in range(cuda.device_count())}
    return sorted(filter(reserved.get, reserved), key=lambda index: -reserved[index])


def uuid_of(gpu: int) -> str:
    """As NVML writes it. This opens no context."""
    return f"GPU-{sys.modules['torch.cuda'].get_device_properties(gpu).uuid}"


def current_stream(device: Any) -> Any:
    return sys.modules["torch.cuda"].current_stream(device)


def synchronize(device: Any) -> None:
    """Never returns behind a collective that a peer has not joined."""
    sys.modules["torch.cuda"].synchronize(device)


def capturing() -> bool:
    """Whether a CUDA graph is being recorded, which must not get our kernels or queries."""
    cuda = started_cuda()
    return cuda is not None and bool(cuda.is_current_stream_capturing())


def cuda_random_state() -> Any:
    """That of the current GPU's generator, which is kept on the host."""
    return sys.modules["torch.cuda"].get_rng_state()


def set_cuda_random_state(state: Any) -> None:
    sys.modules["torch.cuda"].set_rng_state(state)
