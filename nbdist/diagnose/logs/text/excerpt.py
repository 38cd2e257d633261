"""Cutting a huge log down to what can matter, in linear time and flat memory.

A log that fits the budget is kept whole. Of a larger one we keep the start, the end, the pages
around each new kind of trouble, and the first line of every shape.
"""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

_PAGE = 8192
_LINE_COST = 30
_EMPTY_PAGE_COST = 8 * _PAGE  # a page of lines so short that they say nothing
_PAGES_BEFORE, _PAGES_AFTER = 5, 2  # a traceback stands before its error, and may be interleaved
_REPEATS = 12  # pages kept for one kind of trouble: enough to hear it from many ranks
_HITS_PER_PAGE = 60
_REMEMBERED = 50_000
_LONGEST_SAMPLE = 2000
_NUMBERS = b"0123456789abcdef.+- "  # without them, lines that differ in figures look the same
_TROUBLE = (
    *(b"Error", b"Exception", b"error:", b"Traceback", b"Assertion", b"exitcode", b"return code"),
    *(b"Watchdog", b"NCCL WARN", b"signal", b"Killed", b"of memory", b"core dumped", b" nan"),
)


class Piece(NamedTuple):
    offset: int
    line: int  # the number of the line in which it starts
    data: bytes
    cost: int  # of reading it closely: its size, and more for each line


class Passage(NamedTuple):
    """A stretch of the log with nothing left out."""

    line: int
    text: str


def sift(blocks: Iterable[bytes], budget: int) -> list[Passage]:
    """Keep at most about three times `budget` bytes."""
    pages = _pages(blocks)
    start: list[Piece] = []
    room = budget
    for page in pages:
        start.append(page)
        room -= page.cost
        if room < 0:
            return _passages(_select(chain(start, pages), budget))
    return _passages(start)


class _Ends:
    """The first and the last pieces of a sequence, up to a size."""

    def __init__(self, first: int, last: int) -> None:
        self._first: list[Piece] = []
        self._last: deque[Piece] = deque()
        self._first_room, self._last_room = first, last

    def add(self, piece: Piece) -> None:
        if self._first_room > 0:
            self._first.append(piece)
            self._first_room -= piece.cost
            return
        self._last.append(piece)
        self._last_room -= piece.cost
        while self._last_room < 0 and len(self._last) > 1:
            self._last_room += self._last.popleft().cost

    def __iter__(self) -> Iterator[Piece]:
        return chain(self._first, self._last)


def _select(pages: Iterable[Piece], budget: int) -> list[Piece]:
    ends, troubled = _Ends(budget // 8, budget // 2), _Ends(budget, budget // 2)
    samples = _Samples(budget // 2)
    recent: deque[Piece] = deque(maxlen=_PAGES_BEFORE + 1)
    troubles: Counter[bytes] = Counter()
    owed = 0
    for page in pages:
        ends.add(page)
        samples.take_from(page)
        if is_troubled := _has_new_trouble(page.data, troubles):
            owed = _PAGES_AFTER + 1
        if is_troubled or page.cost < _EMPTY_PAGE_COST:
            recent.append(page)
        if owed:
            owed -= 1
            while recent:
                troubled.add(recent.popleft())
    return [*ends, *troubled, *samples.pieces]


def _has_new_trouble(page: bytes, seen: Counter[bytes]) -> bool:
    kinds = set()
    for word in _TROUBLE:
        position = -1
        for _ in range(_HITS_PER_PAGE):
            if (position := page.find(word, position + 1)) < 0:
                break
            kinds.add(page[position : position + 90].partition(b"\n")[0])
    kinds = {kind.translate(None, _NUMBERS)[:32] for kind in kinds}
    if len(seen) > _REMEMBERED:
        seen.clear()
    seen.update(kinds)
    return any(seen[kind] <= _REPEATS for kind in kinds)


class _Samples:
    """The first line of each shape, for signs that hold none of the words of trouble."""

    def __init__(self, room: int) -> None:
        self.pieces: list[Piece] = []
        self._room = room
        self._shapes: set[bytes] = set()

    def take_from(self, page: Piece) -> None:
        if self._room <= 0 or page.cost >= _EMPTY_PAGE_COST:
            return
        shapes = page.data.translate(None, _NUMBERS).split(b"\n")
        if self._shapes.issuperset(shapes):
            return
        offset = page.offset
        for index, (shape, line) in enumerate(zip(shapes, page.data.split(b"\n"), strict=True)):
            if shape not in self._shapes:
                self._shapes.add(shape)
                self._room -= len(line) + _LINE_COST
                self.pieces.append(_piece(offset, page.line + index, line[:_LONGEST_SAMPLE]))
            offset += len(line) + 1


def _pages(blocks: Iterable[bytes]) -> Iterator[Piece]:
    offset, line, rest = 0, 1, b""
    for block in blocks:
        data, start = rest + block, 0
        while len(data) - start >= _PAGE:
            end = _page_end(data, start)
            yield _piece(offset, line, data[start:end])
            offset, line, start = offset + end - start, line + data.count(b"\n", start, end), end
        rest = data[start:]
    yield _piece(offset, line, rest)


def _piece(offset: int, line: int, data: bytes) -> Piece:
    lines = data.count(b"\n") + data.count(b"\r")
    return Piece(offset, line, data, len(data) + _LINE_COST * lines)


def _page_end(data: bytes, start: int) -> int:
    for separator in (b"\n", b"\r", b" "):
        if (found := data.rfind(separator, start + _PAGE // 2, start + _PAGE)) >= 0:
            return found + 1
    return start + _PAGE


def _passages(pieces: list[Piece]) -> list[Passage]:
    """Join adjacent pieces again. A piece inside another is dropped."""
    stretches: list[list[Piece]] = []
    end = -1
    for piece in sorted(pieces, key=lambda piece: (piece.offset, -len(piece.data))):
        if piece.offset > end:
            stretches.append([])
        if piece.offset >= end:
            stretches[-1].append(piece)
            end = piece.offset + len(piece.data)
    return [
        Passage(stretch[0].line, b"".join(piece.data for piece in stretch).decode(errors="replace"))
        for stretch in stretches
    ]
