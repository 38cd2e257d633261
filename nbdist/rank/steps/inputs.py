"""The size and the fingerprint of what the model is given in one step.

A fingerprint is the sum of one byte of each of some values, which lie at the same places in each
sample. So it is the same on any device, and however the samples are divided among the ranks.
"""

import ctypes
import functools
import sys
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nbdist.protocol.steps import FINGERPRINT_MODULUS
from nbdist.rank.introspect.cuda import capturing
from nbdist.rank.introspect.tensors import tensors_in, unobserved
from nbdist.rank.silent.async_reader import AsyncReader
from nbdist.rank.silent.fingerprints import INTEGERS

# How many values are read of each sample. Prompts often share most of their tokens.
MOST_TOKENS = 4096
MOST_VALUES = 16

_MEMORY = ctypes.c_char * 2**40


@dataclass(slots=True)
class StepInputs:
    """Of each forward, only the token ids count, or else the largest input."""

    size: int | None = None  # elements
    rows: int | None = None
    fingerprint: int | None = None

    def add(self, args: tuple[Any, ...], kwargs: dict[str, Any], readings: AsyncReader) -> None:
        torch, tensor = sys.modules["torch"], _main_input(args, kwargs)
        size = 0 if tensor is None else tensor.numel()
        self.size = (self.size or 0) + size
        if not size or type(tensor) is not torch.Tensor or tensor.layout is not torch.strided:
            return
        if tensor.requires_grad or tensor.is_nested or not (shape := tensor.shape):
            return
        self.rows = (self.rows or 0) + shape[0]
        places = _places(size // shape[0], tensor.dtype)
        if places is None:
            return
        if tensor.is_cpu and tensor.is_contiguous() and (address := tensor.data_ptr()):
            self._add_sum([_sum_on_host(address, size, *places)])
        elif tensor.is_cpu or (tensor.is_cuda and not capturing()):
            with unobserved():
                readings.take([_sum_by_torch(tensor, *places)], self._add_sum)

    def _add_sum(self, values: list[int]) -> None:
        self.fingerprint = ((self.fingerprint or 0) + values[0]) % FINGERPRINT_MODULUS


def _main_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensor = kwargs.get("input_ids")
    if len(args) == 1 and not kwargs:
        tensor = args[0]
    if type(tensor) is sys.modules["torch"].Tensor:
        return tensor
    return max(tensors_in([args, kwargs]), key=lambda found: found.numel(), default=None)


@functools.lru_cache(maxsize=4096)
def _places(sample_size: int, dtype: Any) -> tuple[int, int, int, int] | None:
    """The first value, the stride to the next, their width, and the byte that is read of each."""
    width = dtype.itemsize
    if dtype.is_complex or "qint" in str(dtype) or "quint" in str(dtype):
        return None
    most, byte = MOST_TOKENS, 0
    if dtype.is_floating_point or width == 1:
        most, byte = MOST_VALUES, max(0, width - 2)  # the last bits of a float may all be 0
    count = next(n for n in range(min(most, sample_size), 0, -1) if sample_size % n == 0)
    stride = sample_size // count
    return stride * 3 // 8, stride, width, byte  # away from the edge of an image


def _sum_on_host(address: int, size: int, first: int, stride: int, width: int, byte: int) -> int:
    """Without torch's operators, which are dear on a cold cache. Adler-32 has the sum of bytes."""
    chosen: Any = _MEMORY.from_address(address)[
        first * width + byte : size * width : stride * width
    ]
    return zlib.adler32(chosen, 0) & 0xFFFF


def _sum_by_torch(tensor: Any, first: int, stride: int, width: int, byte: int) -> Any:
    torch = sys.modules["torch"]
    if not tensor.is_contiguous():
        chosen = torch.arange(first, tensor.numel(), stride, device=tensor.device)
        tensor, first, stride = tensor.view(getattr(torch, INTEGERS[width])).take(chosen), 0, 1
    flat = tensor.as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8)[first * width + byte :: stride * width].sum()


def index_fingerprint(indices: Sequence[int] | None) -> int | None:
    """Plain sums of indices would often agree by chance."""
    if not indices:
        return None
    return sum(index * index * index for index in indices) % FINGERPRINT_MODULUS
