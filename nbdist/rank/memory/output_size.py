"""The size of an operator's result, before it runs.

Other results are counted once they exist. These operators can make far more than they are
given, so they are refused beforehand, or the host itself could run out.
"""

from collections.abc import Callable
from math import prod
from typing import Any

import torch

Forecast = Callable[[tuple[Any, ...], dict[str, Any]], int]


def _filled(at: int) -> Forecast:
    def forecast(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        like = None
        if isinstance(args[0], torch.Tensor):
            like = args[0]
        device = kwargs.get("device") or (like.device if like is not None else None)
        dtype = kwargs.get("dtype") or (like.dtype if like is not None else None)
        on_cpu = device is None or device.type == "cpu"
        if on_cpu:
            return int(prod(args[at]) * (dtype or torch.get_default_dtype()).itemsize)
        return 0

    return forecast


def _product(left: int, right: int, rows: slice) -> Forecast:
    def forecast(args: tuple[Any, ...], _: dict[str, Any]) -> int:
        count = prod(args[left].shape[rows]) * prod(args[right].shape[-1:])
        if args[right].is_cpu:
            return int(count * args[right].element_size())
        return 0

    return forecast


_FORECASTS: dict[str, Forecast] = {
    **dict.fromkeys(("empty.memory_format", "zeros", "ones", "rand", "randn"), _filled(0)),
    **dict.fromkeys(("new_empty", "new_zeros", "new_ones", "new_full"), _filled(1)),
    **dict.fromkeys(("mm", "bmm"), _product(0, 1, slice(-1))),
    **dict.fromkeys(("addmm", "baddbmm"), _product(1, 2, slice(-1))),
    "embedding": _product(1, 0, slice(None)),
}


def bytes_ahead(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """0 for an operator that is not listed, and while torch only works out shapes."""
    forecast = _FORECASTS.get(name.removeprefix("aten::"))
    if forecast is None or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
        return 0
    return forecast(args, kwargs)
