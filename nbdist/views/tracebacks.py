"""Errors and crashes as text, with the user's frames in full and the libraries' folded."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from nbdist.common.wording import counted, signal_name
from nbdist.protocol.records import Error, Frame

_PACKAGE = re.compile(r"(?:site|dist)-packages/([^/.]+)")


def error_text(error: Error) -> str:
    """A traceback in Python's layout, the deepest cause first."""
    lines = []
    if error.frames:
        lines.append("Traceback (most recent call last):")
    lines += frame_lines(error.frames)
    if error.message:
        lines.append(f"{error.type}: {error.message}")
    else:
        lines.append(error.type)
    if error.cause is not None:
        lines = [error_text(error.cause), "", "That led to:", "", *lines]
    return "\n".join(lines)


def frame_lines(frames: Sequence[Frame]) -> list[str]:
    """The innermost frame is always shown, whoever owns it."""
    lines: list[str] = []
    for user, run in groupby(frames[:-1], key=lambda frame: frame.user):
        alike = list(run)
        if user:
            lines += _in_full(alike)
        else:
            lines.append(_folded(alike))
    return [*lines, *_in_full(frames[-1:])]


def exit_text(code: int) -> str:
    """Write `SIGSEGV` or `exit status 3`."""
    if code >= 0:
        return f"exit status {code}"
    return signal_name(-code)


def _in_full(frames: Sequence[Frame]) -> Iterator[str]:
    for frame, same in groupby(frames):
        yield f'  File "{frame.file}", line {frame.line}, in {frame.function}'
        if frame.code:
            yield f"    {frame.code.strip()}"
        if repeats := len(list(same)) - 1:
            yield f"  [the same frame {counted(repeats, 'more time')}]"


def _folded(frames: Sequence[Frame]) -> str:
    found = (_PACKAGE.search(frame.file) for frame in frames)
    packages = ", ".join(dict.fromkeys(match[1] for match in found if match)) or "libraries"
    return f"  [{counted(len(frames), 'frame')} in {packages}]"
