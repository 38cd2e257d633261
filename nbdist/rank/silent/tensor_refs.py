"""Weak references to the script's tensors, which do not keep torch from swapping them.

`Module.to` and `load_state_dict` swap the contents of a DTensor or another subclass, and
`swap_tensors` refuses a tensor that has a weak reference.
"""

import weakref
from collections.abc import Callable
from typing import Any


class _Link(weakref.ref[Any]):
    __slots__ = ("owner",)
    owner: "weakref.ref[TensorRef]"


class TensorRef:
    """Call it for the tensor, or None once that is freed."""

    __slots__ = ("__weakref__", "_link")

    def __init__(self, tensor: Any) -> None:
        self.point_at(tensor)

    def __call__(self) -> Any:
        link = self._link
        return link and link()

    def point_at(self, tensor: Any) -> None:
        self._link: _Link | None = None
        if tensor is not None:
            self._link = _Link(tensor)
            self._link.owner = weakref.ref(self)


def swap_tensors(call: Callable[..., Any], /, t1: Any, t2: Any) -> Any:
    ours = [(ref, tensor) for tensor in (t1, t2) for ref in _refs_to(tensor)]
    for ref, _ in ours:
        ref.point_at(None)
    try:
        return call(t1, t2)
    finally:
        for ref, tensor in ours:
            ref.point_at(tensor)


def _refs_to(tensor: Any) -> list[TensorRef]:
    links = (link for link in weakref.getweakrefs(tensor) if isinstance(link, _Link))
    return [ref for link in links if (ref := link.owner()) is not None]
