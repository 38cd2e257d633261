"""Clean lines that can be searched as one text, so that no line break hides a phrase."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate

from nbdist.diagnose.causes.phrase import occurrences, squash
from nbdist.diagnose.logs.text.lines import Line


class Log:
    def __init__(self, lines: list[Line]) -> None:
        self.lines = lines
        pieces = [squash(line.text) for line in lines]
        self.squashed = "".join(pieces)
        self._starts = [0, *accumulate(map(len, pieces))]

    def index_at(self, offset: int) -> int:
        """The index of the line that holds this offset of the squashed text."""
        return bisect_right(self._starts, offset) - 1

    def offset_of(self, index: int) -> int:
        return self._starts[max(0, min(index, len(self.lines)))]

    def between(self, first: int, end: int) -> str:
        """The squashed text of a range of lines."""
        return self.squashed[self.offset_of(first) : self.offset_of(end)]

    def saying(self, *phrases: str) -> list[int]:
        """The indices of the lines in which any of the phrases starts."""
        spans = (span for phrase in phrases for span in occurrences(phrase, self.squashed))
        return sorted({self.index_at(start) for start, _ in spans})

    def matches(self, pattern: str) -> Iterator[tuple[int, re.Match[str]]]:
        """Each match of a pattern in the squashed text, with the index of its first line."""
        for match in re.finditer(pattern, self.squashed):
            yield self.index_at(match.start()), match

    def number(self, match: re.Match[str], group: str) -> int:
        """A matched number, without digits that squashing brought up from the next line."""
        start, end = match.span(group)
        last_line = self.index_at(start + match[group].startswith("-"))
        return int(self.squashed[start : min(end, self.offset_of(last_line + 1))])
