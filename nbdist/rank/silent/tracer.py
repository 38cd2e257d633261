"""Checks the result of every operation. It is slow and synchronises, so only reruns use it."""

import math
import sys
import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nbdist.protocol.records import Frame
from nbdist.protocol.silent import NonFiniteOrigin
from nbdist.rank.core.runtime import Runtime
from nbdist.rank.introspect.frames import describe, outwards, user_frame
from nbdist.rank.introspect.tensors import plain, tensors_in

FINITE, INF, NAN = range(3)

_UNINITIALISED = ("empty", "resize", "set_")
_OVERWRITING = ("copy_", "fill_", "zero_", "uniform_", "normal_", "bernoulli_", "random_")
# An inf that is given to these is a mask's.
_MASKING = ("fill", "full", "where", "scalar_tensor", "pad", "clamp", "norm", "nan_to_num")


class Tracer(TorchDispatchMode):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__()
        self.origins: dict[int, NonFiniteOrigin] = {}  # by the backward that they lead to or are in
        self._runtime = runtime
        self._round = 0
        self._made_by: dict[int, tuple[str, Frame | None]] = {}  # by autograd's sequence number
        self._names: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()

    def begin_round(self, number: int) -> None:
        self._round = number
        self._made_by.clear()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if any(kind is not torch.Tensor and kind is not torch.nn.Parameter for kind in types):
            return NotImplemented  # a DTensor comes back as its local operations
        known = self.origins.get(self._round)
        settled = known is not None and not (known.came_in and known.value == "inf")
        if settled or func.namespace != "aten" or func.is_view or not self._runtime.in_script:
            return func(*args, **kwargs)
        if any(word in name for word in _UNINITIALISED):
            return func(*args, **kwargs)
        if not self._runtime.stages.in_backward:
            self._made_by.setdefault(torch.autograd._get_sequence_nr() - 1, self._place())
        given = [args[name in _OVERWRITING :], {k: v for k, v in kwargs.items() if k != "out"}]
        before = _level(given)
        result = func(*args, **kwargs)
        after = _level(args[:1] if result is None else result)
        masks = after == INF and any(word in name for word in _MASKING)
        if after > FINITE and not masks:
            self._note(name, before, after, known)
        return result

    def _note(self, name: str, before: int, after: int, known: NonFiniteOrigin | None) -> None:
        """An inf that merely comes in may be a mask, so any later origin replaces it."""
        came_in = after <= before
        if came_in and after == INF and known is not None:
            return
        node = None
        if self._runtime.stages.in_backward:
            node = torch._C._current_autograd_node()
        forward = node and self._made_by.get(node._sequence_nr())
        module, where = forward or self._place()
        operation = node.name() if node else name
        value: Any = "NaN" if after == NAN else "inf"
        self.origins[self._round] = NonFiniteOrigin(
            value, operation, module, where, bool(node), came_in
        )

    def _place(self) -> tuple[str, Frame | None]:
        here = sys._getframe(1)
        calls = (frame for frame in outwards(here) if frame.f_code.co_name == "_call_impl")
        modules = [frame.f_locals.get("self") for frame in calls]
        return self._name(modules) if modules else "", describe(user_frame(here))

    def _name(self, modules: list[Any]) -> str:
        inner, outer = modules[0], modules[-1]
        if inner not in self._names:
            for path, module in outer.named_modules():
                self._names[module] = f"{path}.".removeprefix("module.").rstrip(".")
        path, kind = self._names.get(inner), type(inner).__name__
        return f"{path} ({kind})" if path else kind


def _level(values: Any) -> int:
    level = FINITE
    for tensor in map(plain, tensors_in(values)):
        if tensor is not None and tensor.is_floating_point() and tensor.element_size() > 1:
            ends = [end.item() for end in tensor.aminmax()]
            if any(map(math.isnan, ends)):
                return NAN
            level = max(level, INF if any(map(math.isinf, ends)) else FINITE)
    return level
