"""Shows on a thread's stack that it waits for a collective, whatever name the call went by."""

import functools
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any


def show_waits(torch: ModuleType) -> None:
    """These methods are native, so a thread that is in one has no frame for it."""
    for owner in (torch.distributed.Work, torch._C.Future):
        owner.wait = _with_frame(owner.wait)


def _with_frame(native: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(native)
    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        return native(self, *args, **kwargs)

    return wait


def is_wait(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_globals is globals()
