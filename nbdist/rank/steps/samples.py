"""A fingerprint of a few weights, cheap enough for every step. Other weights at each turn."""

import ctypes
import sys
import zlib
from typing import Any

from nbdist.rank.introspect.tensors import plain, unobserved
from nbdist.rank.silent.fingerprints import checksum

WINDOW = 512  # elements of each tensor


def fingerprint(tensors: list[Any], turn: int) -> Any:
    """An int, a tensor of one element that is on its way, or None."""
    torch = sys.modules["torch"]
    if all(_in_host_memory(tensor, torch) for tensor in tensors):
        value = 0
        for tensor in tensors:  # without torch's operators, which are dear on a cold cache
            start, length = _span(tensor.numel(), turn)
            width = tensor.element_size()
            window = ctypes.string_at(tensor.data_ptr() + start * width, length * width)
            value = zlib.crc32(window, value)
        return value
    with unobserved():
        windows = [found for tensor in tensors if (found := window_of(tensor, turn)) is not None]
        here = [window for window in windows if window.device == windows[0].device]
        if not here:
            return None
        return checksum(torch.cat(here))


def window_of(tensor: Any, turn: int) -> Any:
    tensor = plain(tensor)
    if tensor is None or not tensor.is_floating_point() or tensor.element_size() == 1:
        return None
    start, length = _span(tensor.numel(), turn)
    start += tensor.storage_offset()
    if (start + length) * tensor.element_size() > tensor.untyped_storage().nbytes():
        return None  # an expanded tensor
    if not tensor.is_contiguous() and not _is_dense(tensor):
        return None
    return tensor.as_strided((length,), (1,), start)


def _is_dense(tensor: Any) -> bool:
    """As in the channels_last format."""
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return bool(tensor.permute(order).is_contiguous())


def _span(count: int, turn: int) -> tuple[int, int]:
    start = turn % max(1, -(-count // WINDOW)) * WINDOW
    return start, min(WINDOW, count - start)


def _in_host_memory(tensor: Any, torch: Any) -> bool:
    if type(tensor) not in (torch.nn.Parameter, torch.Tensor) or tensor.layout is not torch.strided:
        return False
    return bool(tensor.is_cpu and tensor.is_contiguous() and tensor.data_ptr())
