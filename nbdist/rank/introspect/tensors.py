"""Looking at the script's tensors without being noticed."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from nbdist.rank.introspect import zero


class unobserved:
    """Keep our own arithmetic out of autograd, profiles, and modes such as the memory counter.

    It is entered at every step, so it sets torch's switches directly.
    """

    def __enter__(self) -> None:
        native = self._native = sys.modules["torch"]._C
        self._had_grad = native.is_grad_enabled()
        self._profiled = native._autograd._profiler_enabled()
        self._without_modes = native._DisableTorchDispatch()
        self._without_modes.__enter__()
        native._set_grad_enabled(False)
        if self._profiled:
            native._autograd._enable_record_function(False)

    def __exit__(self, *_: object) -> None:
        if self._profiled:
            self._native._autograd._enable_record_function(True)
        self._native._set_grad_enabled(self._had_grad)
        self._without_modes.__exit__(None, None, None)


def operators_are_watched() -> bool:
    """Whether an operator of ours would be noticed outside `unobserved`."""
    native = sys.modules["torch"]._C
    return bool(native._len_torch_dispatch_stack() or native._autograd._profiler_enabled())


def is_tensor(value: object) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("torch"), "Tensor", ()))


def is_sharded(tensor: Any) -> bool:
    """Whether this rank holds only a part of it, under DTensor, FSDP1 or ZeRO-3."""
    if hasattr(tensor, "placements"):
        return not all(placement.is_replicate() for placement in tensor.placements)
    return any(hasattr(tensor, mark) for mark in ("_fsdp_flattened", "_is_flat_param", "ds_numel"))


def shard_of(tensor: Any) -> Any:
    """This rank's shard of a DTensor or of a ZeRO-3 parameter, or the tensor itself."""
    if getattr(tensor, "ds_tensor", None) is not None:
        return zero.partition_of(tensor)
    return getattr(tensor, "_local_tensor", tensor)


def local(tensor: Any) -> Any:
    return shard_of(tensor).detach()


def short_dtype(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def tensors_in(value: Any, depth: int = 0) -> Iterator[Any]:
    """The tensors in a batch or an output, however it is nested."""
    if isinstance(value, sys.modules["torch"].Tensor):
        yield value
    elif depth < 4:
        if hasattr(value, "__dataclass_fields__") and not isinstance(value, Mapping):
            value = getattr(value, "__dict__", ())
        if isinstance(value, Mapping):
            value = list(value.values())
        if isinstance(value, list | tuple):
            for item in value:
                yield from tensors_in(item, depth + 1)


def has_data(tensor: Any) -> bool:
    """FSDP frees the storage under a gathered weight, and reading that would be a crash."""
    if tensor.is_meta:
        return False
    strided = tensor.layout is sys.modules["torch"].strided
    return not strided or not tensor.numel() or tensor.untyped_storage().nbytes() > 0


def plain(tensor: Any) -> Any:
    """This rank's elements as an ordinary dense tensor, or None if there are none to read."""
    tensor = shard_of(tensor)
    if tensor is None or tensor.is_nested or tensor.is_quantized:
        return None
    torch = sys.modules["torch"]
    if type(tensor).__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl:
        return None  # fake, quantized by a library, or waiting for a collective
    if tensor.is_sparse:
        tensor = tensor._values()
    tensor = tensor.detach()
    readable = tensor.layout is torch.strided and tensor.numel() and has_data(tensor)
    return tensor if readable else None
