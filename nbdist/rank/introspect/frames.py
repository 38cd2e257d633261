"""Live frames and exceptions, as records."""

import re
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType, TracebackType

from nbdist.protocol.records import Error, Frame, Stack
from nbdist.protocol.user_code import frame_at, is_plumbing, is_users

MAX_MESSAGE = 8000
MAX_FRAMES = 200
MAX_CAUSES = 5

_PIPELINING = "/torch/distributed/pipelining/"
_QUOTED_FRAME = re.compile(r'^ +File "(.+)", line (\d+), in (\S+)$', re.MULTILINE)


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    """The frame and its callers, without nbdist's own."""
    while frame is not None:
        if not is_plumbing(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def is_from_signal_handler(error: BaseException) -> bool:
    """Python runs a handler wherever the main thread is, and so also within nbdist's hooks."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    functions = [getattr(handler, "func", handler) for handler in handlers]  # of a partial
    codes = [getattr(function, "__code__", None) for function in functions]
    raised_through = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(code in codes and not is_plumbing(code.co_filename) for code in raised_through)


def user_frame(frame: FrameType | None) -> FrameType | None:
    """The innermost frame of the user's own code."""
    while frame is not None and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def user_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """The frames of the user's own code, from the innermost outwards."""
    while frame := user_frame(frame):
        yield frame
        frame = frame.f_back


def other_threads_frames() -> dict[int, FrameType]:
    """With its own frame in it, the caller would form a cycle that keeps the script's tensors."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return frames


def main_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


def describe(frame: FrameType | None, line: int | None = None) -> Frame | None:
    if frame is None:
        return None
    return frame_at(frame.f_code.co_filename, line or frame.f_lineno, frame.f_code.co_name)


def users_line() -> Frame | None:
    """The line of the user's own code that has led to this call."""
    return describe(user_frame(sys._getframe(1)))


def describe_stack(thread: str, frame: FrameType | None) -> Stack:
    frames = [described for live in outwards(frame) if (described := describe(live))]
    return Stack(thread, _shortened(frames[::-1]))


def raised_in(error: BaseException) -> list[tuple[FrameType, int]]:
    """The frames and lines of an exception's traceback, outermost first, without nbdist's own."""
    entries = traceback.walk_tb(error.__traceback__)
    return [(frame, line) for frame, line in entries if not is_plumbing(frame.f_code.co_filename)]


def failure_in_hand() -> BaseException | None:
    """The error that the calling `except` or `finally` block is handling."""
    error = sys.exc_info()[1]
    if isinstance(error, SystemExit):
        return error if error.code else None
    if not isinstance(error, Exception):
        return None
    return error


def cause_of(error: BaseException) -> BaseException | None:
    if error.__cause__:
        return error.__cause__
    if error.__suppress_context__:
        return None
    return error.__context__


def unchain(error: BaseException | None, unrelated: BaseException | None) -> None:
    """Python takes any error that is being handled for the context of the next one."""
    for _ in range(MAX_CAUSES + 1):
        if error is None:
            return
        if error.__context__ is unrelated:
            error.__context__ = None
        error = cause_of(error)


def unwrapped(error: BaseException) -> BaseException:
    """A pipeline raises its own error from the model's. This gives that one, with both stacks."""
    cause, entries = error.__cause__, list(_entries(error.__traceback__))
    if cause is None or not entries or _PIPELINING not in entries[-1].tb_frame.f_code.co_filename:
        return error
    joined = cause.__traceback__
    for entry in reversed(entries[:-1]):
        joined = TracebackType(joined, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    vars(cause).update(vars(error) | vars(cause))  # such as the stage in which it was raised
    return unwrapped(cause.with_traceback(joined))


def _entries(entry: TracebackType | None) -> Iterator[TracebackType]:
    while entry is not None:
        yield entry
        entry = entry.tb_next


def describe_error(error: BaseException, depth: int = 0) -> Error:
    frames = [described for entry in raised_in(error) if (described := describe(*entry))]
    message = _message(error)
    if isinstance(error, SyntaxError) and error.filename:
        frames.append(frame_at(error.filename, error.lineno, "<module>"))
    if "Original Traceback" in message:  # a DataLoader worker's error, raised again in its rank
        quoted = _QUOTED_FRAME.findall(message)
        frames += [frame_at(f, int(line), name) for f, line, name in quoted if not is_plumbing(f)]
        message = _without_quoted_frames(message)
    chained = None
    if depth < MAX_CAUSES and (cause := cause_of(error)) is not None:
        chained = describe_error(cause, depth + 1)
    return Error(type(error).__name__, message[:MAX_MESSAGE], _shortened(frames), chained)


def _message(error: BaseException) -> str:
    try:
        return "\n".join([str(error), *getattr(error, "__notes__", ())])
    except Exception:
        return "<str() of this exception failed>"


def _without_quoted_frames(message: str) -> str:
    lines = message.splitlines()
    kept = [line for line in lines if not line.startswith(("  ", "Original Traceback"))]
    return " ".join(kept)


def _shortened(frames: list[Frame]) -> tuple[Frame, ...]:
    half = MAX_FRAMES // 2
    if len(frames) <= MAX_FRAMES:
        return tuple(frames)
    return tuple(frames[:half] + frames[-half:])
