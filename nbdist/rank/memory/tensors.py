"""Finding tensors, and the storages behind them."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    """The tensors among an operator's arguments or results, which may be in lists."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def is_wrapper(kind: type) -> bool:
    """Whether tensors of this class, like DTensor, keep their data in other tensors."""
    return hasattr(kind, "__tensor_flatten__")


def plain_tensors(tensor: Any) -> Iterator[torch.Tensor]:
    if is_wrapper(type(tensor)):
        for name in tensor.__tensor_flatten__()[0]:
            yield from plain_tensors(getattr(tensor, name))
    elif isinstance(tensor, torch.Tensor):
        yield tensor


def storage_of(tensor: torch.Tensor, device: str) -> torch.UntypedStorage | None:
    """None if the tensor is on another kind of device, or is fake, sparse or not yet made."""
    try:
        storage = tensor.untyped_storage()
    except (RuntimeError, NotImplementedError, ValueError):
        return None
    if storage.device.type == device:
        return storage
    return None
