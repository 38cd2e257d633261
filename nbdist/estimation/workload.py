"""The training run that an estimate is about, and the estimate itself."""

from typing import Any, Literal

from nbdist.protocol.devices import CUDA_CONTEXT_BYTES, DeviceKind
from nbdist.protocol.records import Record

# What the CUDA allocator's statistics leave out. Neither figure is measured by an estimate.
COMMUNICATOR_BYTES = 256 * 2**20
FRAGMENTATION = 0.10


class Workload(Record, frozen=True, kw_only=True):
    model: str
    nproc: int
    device: DeviceKind  # whose kernels to assume
    batch_size: int
    seq_len: int
    dtype: Literal["fp32", "fp16", "bf16"]
    lora_r: int | None = None
    lora_targets: tuple[str, ...] = ()  # none: peft's choice for the architecture
    checkpointing: bool = False
    quantize: Literal["4bit", "8bit"] | None = None
    strategy: Literal["ddp", "fsdp"] = "ddp"

    @property
    def sharded(self) -> bool:
        return self.strategy == "fsdp" and self.nproc > 1


class Peak(Record, frozen=True):
    """The fullest moment of one rank's training step."""

    parts: dict[str, int]
    phase: str
    parameters: int
    trainable: int


class Estimate(Record, frozen=True):
    workload: Workload
    peak: Peak
    gpu_memory: int | None = None

    @property
    def parts(self) -> dict[str, int]:
        return self.peak.parts

    @property
    def peak_bytes(self) -> int:
        """The tensors of one rank."""
        return sum(self.parts.values())

    @property
    def overhead_bytes(self) -> int:
        """An assumed allowance for the CUDA context, NCCL's buffers and fragmentation."""
        communicator = 0
        if self.workload.nproc > 1:
            communicator = COMMUNICATOR_BYTES
        return CUDA_CONTEXT_BYTES + communicator + round(self.peak_bytes * FRAGMENTATION)

    @property
    def fits(self) -> bool | None:
        """Whether tensors and allowance fit in `gpu_memory`; None if that was not given."""
        if self.gpu_memory is None:
            return None
        return self.peak_bytes + self.overhead_bytes <= self.gpu_memory

    def to_dict(self) -> dict[str, Any]:
        """The estimate as `--json` prints it."""
        return {
            "schema": 1,
            "peak_bytes": self.peak_bytes,
            "parts": self.parts,
            "overhead_bytes": self.overhead_bytes,
            "fits": self.fits,
        }
