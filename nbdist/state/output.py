"""The end of a rank's output, as a terminal would show it."""

import re
from collections import deque

MAX_LINES = 2000
MAX_LINE_LENGTH = 4000

_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\))")


class OutputTail:
    """The last lines written, in bounded memory. A progress bar overwrites its own line."""

    def __init__(self) -> None:
        self._lines: deque[str] = deque(maxlen=MAX_LINES)
        self._open = ""
        self.count = 0  # complete lines ever written
        self.version = 0

    def write(self, text: str) -> None:
        *complete, rest = (self._open + text).split("\n")
        self._lines.extend(without_escapes(_last_drawn(line)) for line in complete[-MAX_LINES:])
        self._open = _last_drawn(rest)
        if rest.endswith("\r"):
            self._open += "\r"
        self.count += len(complete)
        self.version += 1

    def text(self) -> str:
        return "\n".join([*self._lines, self._open])

    def rewrite(self, text: str) -> None:
        """Replace what `text()` gave."""
        *complete, self._open = text.split("\n")
        self._lines = deque(complete, maxlen=MAX_LINES)
        self.version += 1

    @property
    def dropped(self) -> int:
        return self.count - len(self._lines)

    def lines(self) -> list[str]:
        unfinished = without_escapes(self._open.rstrip("\r"))
        if unfinished:
            return [*self._lines, unfinished]
        return list(self._lines)


def _last_drawn(line: str) -> str:
    drawn = line.rstrip("\r").rpartition("\r")[2]
    if len(drawn) <= MAX_LINE_LENGTH:
        return drawn
    return drawn[:MAX_LINE_LENGTH] + "…"


def without_escapes(text: str) -> str:
    """Colours and cursor movements."""
    return _ESCAPE.sub("", text)
