"""Python values from a rank, as data that is safe to load."""

import array
import enum
import os
import sys
from collections.abc import Mapping
from typing import Any

_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


def pack(value: Any) -> Any:
    """Turn a value into `[kind, content]` lists. Tensors become NumPy arrays."""
    if isinstance(value, enum.Enum):
        return pack(value.value)
    if value is None or isinstance(value, bool | bytes):
        return value
    if isinstance(value, int):
        if abs(value) < 2**63:
            return int(value)
        return ["int", hex(value)]
    if isinstance(value, float):
        return float(value)
    if isinstance(value, str | os.PathLike):
        return str(value)
    if isinstance(value, complex):
        return ["complex", [value.real, value.imag]]
    if isinstance(value, Mapping):
        return ["dict", [[pack(key), pack(item)] for key, item in value.items()]]
    for name, container in _CONTAINERS.items():
        if isinstance(value, container):
            return [name, [pack(item) for item in value]]
    if isinstance(value, range | array.array):
        return pack(list(value))
    return _pack_numeric(value)


def _pack_numeric(value: Any) -> Any:
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch and isinstance(value, torch.dtype | torch.device):
        return str(value)
    if torch and isinstance(value, torch.Tensor):
        local = (value.to_local() if hasattr(value, "to_local") else value).detach().cpu()
        if local.ndim == 0 or numpy is None:
            return pack(local.tolist())
        return pack((local.float() if local.dtype is torch.bfloat16 else local).numpy())
    if numpy and isinstance(value, numpy.generic):
        return pack(value.item())
    if numpy and isinstance(value, numpy.ndarray) and not value.dtype.hasobject:
        return ["array", [value.dtype.str, list(value.shape), value.tobytes()]]
    raise TypeError(
        f"a {type(value).__name__} cannot be brought into the notebook: ask for numbers, text, "
        "tensors or containers of them, or for its repr()"
    )


def unpack(packed: Any) -> Any:
    if not isinstance(packed, list):
        return packed
    kind, content = packed
    if kind == "int":
        return int(content, 16)
    if kind == "complex":
        return complex(*content)
    if kind == "dict":
        return {unpack(key): unpack(item) for key, item in content}
    if kind == "array":
        import numpy

        dtype, shape, data = content
        return numpy.frombuffer(data, dtype).reshape(shape).copy()
    return _CONTAINERS[kind](unpack(item) for item in content)
