"""Errors that the script catches. Python offers no hook for that, but most handlers say so."""

import ast
import contextlib
import sys
from collections.abc import Callable
from types import FrameType

from nbdist.rank.introspect.frames import user_frames
from nbdist.rank.introspect.syntax import around

_CATCH_ALL = {"Exception", "BaseException", "RuntimeError"}  # torch raises the last for anything


def listen_to_output(heard: Callable[[], None]) -> None:
    """Call `heard` when something is printed or logged while an exception is being handled."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError):  # a stream of someone else's making
            stream.write = _listening(stream.write, heard)  # type: ignore[method-assign]


def _listening(usual: Callable[[str], int], heard: Callable[[], None]) -> Callable[[str], int]:
    in_hand = sys.exc_info

    def write(text: str, /) -> int:
        if in_hand()[1] is not None:
            heard()
        return usual(text)

    return write


def handler_in(frame: FrameType) -> ast.ExceptHandler | None:
    """The `except` clause that the frame is running."""
    line = frame.f_lineno
    for statement in around(frame.f_code.co_filename, line):
        for handler in getattr(statement, "handlers", ()):
            if handler.lineno <= line <= handler.end_lineno:
                return handler  # type: ignore[no-any-return]
    return None


def catches_all(handler: ast.ExceptHandler) -> bool:
    if handler.type is None:
        return True
    return any(getattr(node, "id", None) in _CATCH_ALL for node in ast.walk(handler.type))


def in_loop(frame: FrameType) -> bool:
    """Whether the frame's line, or any of the lines that led to it, is in a loop."""
    return any(
        isinstance(statement, ast.For | ast.While)
        for caller in user_frames(frame)
        for statement in around(caller.f_code.co_filename, caller.f_lineno)
    )
