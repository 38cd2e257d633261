"""A source file as highlighted lines, without its secrets."""

import bisect
import re
from collections.abc import Iterator
from typing import Any

from pygments.lexers.python import PythonLexer
from pygments.token import Comment, Keyword, Name, Number, Operator, String

from nbdist.common.masking import MASK, find_secrets
from nbdist.common.secrets import Secrets
from nbdist.views.markup import Content, Html, joined, tag

_CLASSES = (
    (Comment, "comment"),
    (String, "string"),
    (Number, "number"),
    (Keyword, "keyword"),
    (Operator.Word, "keyword"),
    (Name.Function, "definition"),
    (Name.Class, "definition"),
    (Name.Decorator, "definition"),
)


def listing_html(text: str, secrets: Secrets) -> Html:
    lines: list[list[Content]] = [[]]
    for _, kind, token in _tokens(_masked(text, secrets)):
        name = next((name for general, name in _CLASSES if kind in general), None)
        for index, piece in enumerate(token.split("\n")):
            if index:
                lines.append([])
            if piece:
                lines[-1].append(tag(f"span.{name}", piece) if name else piece)
    if not lines[-1]:
        lines.pop()
    return joined(
        tag("div", tag("a.gutter", str(number)), tag("span.code", line), data_line=number)
        for number, line in enumerate(lines, 1)
    )


def _tokens(text: str) -> Iterator[tuple[int, Any, str]]:
    yield from PythonLexer().get_tokens_unprocessed(text)


def _masked(text: str, secrets: Secrets) -> str:
    """Each line keeps its number. In `password = read()`, what follows the name is only code."""
    tokens = list(_tokens(text))
    starts = [start for start, _, _ in tokens]

    def is_written_out(position: int) -> bool:
        kind = tokens[bisect.bisect_right(starts, position) - 1][1]
        return kind in String or kind in Comment or kind in Number

    spans = [(start, end) for start, end, _ in find_secrets(text) if is_written_out(start)]
    for value in secrets.known:
        spans += [found.span() for found in re.finditer(re.escape(value), text)]
    pieces, done = [], 0
    for start, end in sorted(spans):
        if end > done:
            pieces += [text[done:start], MASK, "\n" * text.count("\n", max(start, done), end)]
            done = end
    return "".join([*pieces, text[done:]])
