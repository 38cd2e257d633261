"""What ranks run on."""

from typing import Literal

DeviceKind = Literal["cuda", "cpu"]
DeviceChoice = Literal["auto", "cuda", "cpu"]

# Outside torch's allocator, so no figure of torch's counts it. It is assumed where NVML is silent.
CUDA_CONTEXT_BYTES = 512 * 2**20
# What must be free for another process to start: its context, and NCCL's buffers.
NEW_PROCESS_BYTES = 2 * CUDA_CONTEXT_BYTES


def backend_for(device: DeviceKind) -> str:
    if device == "cuda":
        return "nccl"
    return "gloo"
