"""The frame in which a rank is stopped, and running code in it."""

import contextlib
import ctypes
import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from nbdist.common.wording import counted
from nbdist.errors import NbdistError
from nbdist.protocol.records import Frame
from nbdist.protocol.user_code import is_users
from nbdist.rank.introspect.frames import describe, outwards, raised_in

_snapshots: list[dict[str, Any]] = []


@dataclass
class PausedFrame:
    frame: FrameType | None  # None: the globals of `__main__`
    error: BaseException | None = None  # what it failed with
    line: int | None = None  # the first of a statement, which Python may begin on a later one

    @property
    def where(self) -> Frame | None:
        return describe(self.frame, self.line)

    def stack(self) -> list[tuple[FrameType, int]]:
        """Frames and their lines, the innermost first. After a failure, those of its traceback."""
        if self.error is not None:
            return raised_in(self.error)[::-1]
        return [(frame, frame.f_lineno) for frame in outwards(self.frame)]

    def outer(self, count: int) -> "PausedFrame":
        """That many of the user's frames further out."""
        if count == 0:
            return self
        frames = [frame for frame, _ in self.stack()]
        beyond = frames[frames.index(self.frame) + 1 :] if self.frame in frames else []
        callers = [frame for frame in beyond if is_users(frame.f_code.co_filename)]
        if count > len(callers):
            raise NbdistError(
                f"Your code has {counted(len(callers), 'frame')} outside this one, so --up {count} "
                "is too far; %dist_stacks shows them."
            )
        return PausedFrame(callers[count - 1], self.error)

    @contextlib.contextmanager
    def namespace(self, extras: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """The frame's variables as one dict, whose changes are written back.

        One dict rather than globals and locals, or a cell's lambdas would not see the locals.
        """
        frame = self.frame
        if frame is None:
            module = vars(sys.modules["__main__"])
        else:
            module = frame.f_globals
        local = module if frame is None else frame.f_locals
        lent = {k: value for k, value in extras.items() if k not in module and k not in local}
        if frame is None or local is module:
            module.update(lent)
            try:
                yield module
            finally:
                for name, value in lent.items():
                    if name in module and module[name] is value:
                        del module[name]
            return
        before = {**lent, **module, **local}
        merged = dict(before)
        try:
            yield merged
        finally:
            _write_back(frame, before, merged)


def _write_back(frame: FrameType, before: dict[str, Any], after: dict[str, Any]) -> None:
    code = frame.f_code
    own = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
    changed = {k: v for k, v in after.items() if k not in before or before[k] is not v}
    local = frame.f_locals
    for name, value in changed.items():
        (local if name in own else frame.f_globals)[name] = value
    for name in before.keys() - after.keys():
        if name in own:
            local[name] = None  # a running frame's variable cannot be unbound from outside
        else:
            frame.f_globals.pop(name, None)
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
    forget_later(frame)


def copy_of_locals(frame: FrameType) -> dict[str, Any]:
    """On the frame's own thread. Afterwards, only the copy keeps their tensors alive."""
    snapshot = frame.f_locals
    copied = dict(snapshot)
    # 3.10 writes the snapshot back after each call of a trace function.
    can_clear = sys.version_info >= (3, 11) or frame.f_trace is None
    if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED and can_clear:
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        snapshot.clear()
    return copied


def forget_later(frame: FrameType) -> None:
    """Before 3.13, `f_locals` is a copy that would keep the first batch's tensors alive."""
    if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        _snapshots.append(frame.f_locals)


def forget_snapshots() -> None:
    """Call on the script's thread, and not from a trace function, which writes them back."""
    while _snapshots and sys.gettrace() is None:
        _snapshots.pop().clear()
