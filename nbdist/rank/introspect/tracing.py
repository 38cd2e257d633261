"""Tells real computation from what torch only traces, or runs on tensors that have no values.

A hook that ran then would end up in the user's graph, or take a count of FLOPs for training.
"""

import sys
from typing import Any


def is_tracing() -> bool:
    """Under torch.export, jit.trace, fx, a transform of torch.func, or FakeTensorMode."""
    torch = sys.modules.get("torch")
    compiler = getattr(torch, "compiler", None)
    if torch is None or compiler is None:
        return False
    # Flags, since torch.compile may compile a function that we call, and change its answer.
    fx = sys.modules.get("torch.fx._symbolic_trace")
    if getattr(compiler, "_is_compiling_flag", False) or getattr(fx, "_is_fx_tracing_flag", False):
        return True
    native = torch._C
    if native._is_tracing() or native._functorch.peek_interpreter_stack() is not None:
        return True
    if not native._len_torch_dispatch_stack():
        return False
    return native._get_dispatch_mode(native._TorchDispatchModeKey.FAKE) is not None


def is_fake(tensor: Any) -> bool:
    """Whether it has only a shape: it is on the meta device, or is a FakeTensor."""
    return bool(tensor.is_meta) or hasattr(tensor, "fake_mode")
