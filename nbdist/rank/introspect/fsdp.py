"""Finds out from the stack which module a collective of FSDP's is for."""

import os.path
from types import FrameType
from typing import Any

from nbdist.protocol.routes import ROOT

_FSDP2 = "/_fsdp_param_group.py"
_FSDP1 = "/fsdp/_runtime_utils.py"
_FSDP1_CALLERS = ("_unshard", "_post_backward_hook")
_NEAREST = 16  # frames


def module_in(frame: FrameType | None) -> str:
    """Its name in the model, or "" if the call is for none, as when gradients are clipped."""
    for _ in range(_NEAREST):
        if frame is None:
            break
        code = frame.f_code
        if code.co_filename.endswith(_FSDP2) and "self" in code.co_varnames:
            return getattr(frame.f_locals.get("self"), "_module_fqn", None) or ROOT
        if code.co_name in _FSDP1_CALLERS and code.co_filename.endswith(_FSDP1):
            variables = frame.f_locals
            return _name_of(variables.get("state"), variables.get("handle"))
        frame = frame.f_back
    return ""


def _name_of(state: Any, handle: Any) -> str:
    """What the full names of its parameters have in common."""
    if getattr(state, "_is_root", True):
        return ROOT
    known = getattr(getattr(state, "_exec_order_data", None), "param_to_fqn", {})
    flat = getattr(handle, "flat_param", None)
    originals = getattr(flat, "_params", None) or ()
    held = [flat, *originals[:1], *originals[-1:]]
    names = [name for part in held if part in known for name in (known[part][0], known[part][-1])]
    return str(os.path.commonprefix(names)).rpartition(".")[0]  # noqa: RUF071
