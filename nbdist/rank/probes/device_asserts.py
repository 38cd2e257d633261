"""Keeps the values that a kernel asserts on, since no tensor can be read once it has.

That takes a wait for the GPU before each such kernel. So it is done only under
CUDA_LAUNCH_BLOCKING=1, where every kernel waits anyway.
"""

import functools
import os
import sys
from types import ModuleType
from typing import Any

from nbdist.rank.core.observer import Observer
from nbdist.rank.introspect.cuda import capturing
from nbdist.rank.introspect.tensors import unobserved

# The position of the argument that each operator checks.
_CHECKED = {
    "embedding": 1,
    "_embedding_bag": 1,
    "nll_loss_forward": 1,
    "nll_loss2d_forward": 1,
    "binary_cross_entropy": 0,
}


class DeviceAsserts(Observer):
    def install(self) -> None:
        self._kept: tuple[int, Any] | None = None  # its address on the GPU, and the copy
        self._library: Any = None

    def stage_began(self, stage: str) -> None:
        """A script may set the variable itself, at any time before CUDA starts."""
        blocking = os.environ.get("CUDA_LAUNCH_BLOCKING") == "1"
        if blocking and self._library is None and "torch" in sys.modules:
            self._intercept(sys.modules["torch"])

    def _intercept(self, torch: ModuleType) -> None:
        self._below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
        self._library = torch.library.Library("aten", "IMPL")
        for name, position in _CHECKED.items():
            kernel = functools.partial(self._run, getattr(torch.ops.aten, name).default, position)
            self._library.impl(name, kernel, "BackendSelect", with_keyset=True)

    def _run(self, operator: Any, position: int, keys: Any, *args: Any) -> Any:
        checked = args[position]
        if not checked.is_cuda or capturing():
            return operator.redispatch(keys & self._below, *args)
        with unobserved():
            copy = checked.detach().cpu()
        try:
            return operator.redispatch(keys & self._below, *args)
        except RuntimeError:
            self._kept = (checked.data_ptr(), copy)
            raise

    def copy_of(self, tensor: Any) -> Any:
        """The values from before the assert, if this is the tensor that it was about."""
        if self._kept is None:
            return None
        address, copy = self._kept
        same = tensor.data_ptr() == address and tensor.numel() == copy.numel()
        if same and tensor.dtype == copy.dtype:
            return copy
        return None
