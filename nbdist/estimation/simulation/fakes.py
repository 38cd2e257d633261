"""Torch modes that run a model without its data, and with a GPU's choice of kernels."""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.distributed.tensor import DTensor
from torch.nn import functional
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

LARGEST_REAL_TENSOR = 16 * 2**20
INDEX_TYPES = (torch.int64, torch.int32, torch.bool)
NEEDS_DATA = (DataDependentOutputException, DynamicOutputShapeException)


def tensors_in(*values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def inferring_shapes() -> bool:
    """Whether DTensor is trying an operation on fake tensors of its own, as in a real run."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


class MostlyFake(TorchDispatchMode):
    """Fake every tensor but token ids, positions, masks and scalars.

    Models branch on those. When they are fake too, transformers believes that it is being traced
    and builds attention masks that a real run does without.
    """

    def __init__(self) -> None:
        super().__init__()
        self.fake = FakeTensorMode(allow_non_fake_inputs=True)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back as operations on this rank's shard
        kwargs = kwargs or {}
        if func.name() == "aten::_grouped_mm":  # experts: the fake kernel knows only bfloat16
            left, right, *rest = args
            return func(left.bfloat16(), right.bfloat16(), *rest, **kwargs).to(left.dtype)
        creates = func.namespace == "aten" and not (func.is_view or func._schema.is_mutable)
        if FakeTensor in types or not creates or inferring_shapes():
            return func(*args, **kwargs)
        try:
            with self.fake:
                result = func(*args, **kwargs)
        except NEEDS_DATA:
            return func(*args, **kwargs)
        if all(map(_stays_real, tensors_in(result))):
            return func(*args, **kwargs)
        return result


def _stays_real(tensor: torch.Tensor) -> bool:
    if tensor.dtype in INDEX_TYPES:
        return tensor.numel() * tensor.element_size() <= LARGEST_REAL_TENSOR
    return tensor.dim() == 0


def cuda_kernels() -> AbstractContextManager[Any]:
    """Avoid the two places where a CPU keeps much more for backward than a GPU does."""
    return mock.patch.multiple(
        functional, scaled_dot_product_attention=_fused_attention, dropout=_fused_dropout
    )


def _fused_attention(*args: Any, **kwargs: Any) -> torch.Tensor:
    """A GPU's fused kernels apply dropout themselves. A CPU falls back to the full matrix."""
    kwargs.pop("dropout_p", None)
    return scaled_dot_product_attention(*args[:4], **kwargs)


def _fused_dropout(
    input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> torch.Tensor:
    """A GPU keeps a mask of booleans, a CPU one of floats."""
    if training and p > 0:
        return torch.native_dropout(input, p, True)[0]
    return input
