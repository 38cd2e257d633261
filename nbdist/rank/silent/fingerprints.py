"""Scalars that stand for tensors. They are integers, so no order of summation changes them."""

import sys
from typing import Any

from nbdist.rank.introspect.cuda import cuda_is_started, cuda_random_state
from nbdist.rank.introspect.tensors import plain

SAMPLED = 1 << 16  # elements of an input

INTEGERS = {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}
_SPREAD = 0x2545F4914F6CDD1D


def _bits(tensor: Any) -> Any:
    tensor = plain(tensor)
    if tensor is None:
        return None
    torch = sys.modules["torch"]
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.view(getattr(torch, INTEGERS[tensor.element_size()]))


def checksum(tensor: Any) -> Any:
    """Changes with any element. The sum wraps around, because a wider one would need a copy."""
    bits = _bits(tensor)
    if bits is None:
        return None
    return bits.sum(dtype=bits.dtype).long()


def batch_fingerprint(tensor: Any) -> Any:
    """Depends on where each element is, as the plain sums of token ids often agree by chance."""
    bits = _bits(tensor)
    if bits is None:
        return None
    whole = bits.sum(dtype=bits.dtype)
    while bits.numel() > SAMPLED:
        longest = max(range(bits.ndim), key=bits.size)
        bits = bits.movedim(longest, 0)[::2]
    places = sys.modules["torch"].arange(1, bits.numel() + 1, device=bits.device) * _SPREAD
    return (bits.reshape(-1).long() * (places ^ (places >> 29))).sum() + whole


def random_state() -> bytes:
    """The generators' states, which are on the host for CUDA too."""
    torch = sys.modules["torch"]
    states = [torch.get_rng_state()]
    if cuda_is_started():
        states.append(cuda_random_state())
    return b"".join(bytes(state.tolist()) for state in states)
