"""Undoing hard wraps, which fall inside words and paths."""

import re
from collections import Counter
from collections.abc import Iterator

from nbdist.diagnose.logs.text.prefixes import peel
from nbdist.diagnose.logs.text.syntax import TRACEBACK_START, parse_exception

Numbered = tuple[int, str]

_NARROWEST = 30
_FRESH_START = re.compile(
    r"\s*(?:File \"|\[rank\d+\]|[=─-]{8})| {4}\S|(?:\x1b\[\d+m)?(?: {3,}|-{2,}> ?)\d"
)
_RULE = re.compile(r"[│┃╮╯|]$|^(.)\1+$")  # a box or a rule, which has one width by design
_UNFINISHED = re.compile(r"[. ]$|\.(?:[A-Z][a-z]+)+$")  # as `errors.Child` before `FailedError`
_DIGITS = re.compile(r"\d+")
_NO_FIGURES = str.maketrans("", "", "0123456789")


def unwrap(lines: list[Numbered]) -> Iterator[Numbered]:
    """Join each line that fills the terminal's width to the one that continues it."""
    width = _width([text for _, text in lines])
    parts: list[str] = []
    first = gap = 0
    for number, text in lines:
        rest = None
        if parts and width and gap in (0, 1):
            rest = _continuation(parts, text)
        if rest is not None:
            parts.append(" " * gap + rest)  # a trailing space may have been trimmed
        else:
            if parts:
                yield first, "".join(parts)
            first, parts = number, [text]
        gap = -1 if _RULE.search(text) else width - len(text)
    if parts:
        yield first, "".join(parts)


def _width(texts: list[str]) -> int:
    """The length that many lines have, with almost none longer. 0 if there is none."""
    # Lines that differ only in their figures have one length by design.
    shapes = {(len(text), text.translate(_NO_FIGURES)) for text in texts if not _RULE.search(text)}
    lengths = Counter(length for length, _ in shapes)
    longer, best = 0, 0
    for length in sorted(lengths, reverse=True):
        if length < _NARROWEST:
            break
        # The few longer lines are prose around the paste.
        if lengths[length] >= max(2, 2 * longer, 2 * lengths[best] if best else 0):
            best = length
        longer += lengths[length]
    return best


def _continuation(parts: list[str], text: str) -> str | None:
    """The text without the prefixes that it shares with the line's start, if it continues it."""
    start, (label, rest) = parts[0], peel(text)
    if label.ends:
        prefix = _DIGITS.sub("0", text[: label.ends[-1]])
        shared = _DIGITS.sub("0", start).startswith(prefix)
        if (label.rank is not None and not start.startswith(text[: label.ends[-1]])) or (
            not shared and (label.level or len(prefix) > 12)
        ):
            return None
        if not shared:
            rest = text
    alike = rest[:16].translate(_NO_FIGURES) == peel(start)[1][:16].translate(_NO_FIGURES)
    if alike or _FRESH_START.match(rest) or TRACEBACK_START.match(rest):
        return None
    if parse_exception(rest) and rest[0].isupper() and not _UNFINISHED.search(parts[-1]):
        return None
    return rest
