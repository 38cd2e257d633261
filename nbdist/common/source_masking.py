"""Masks the secrets in Python source, and leaves its code and its line numbers as they are."""

import bisect
import re

from nbdist.common.masking import MASK, Found, find_secrets
from nbdist.common.secrets import Secrets


def mask_source(text: str, secrets: Secrets) -> str:
    """Secrets that `text` spells out are known from now on."""
    written = _written_out(text)
    secrets.add(text[start:end] for start, end, distinctive in written if distinctive)
    spans = [(start, end) for start, end, _ in written]
    for value in secrets.known:
        spans += [found.span() for found in re.finditer(re.escape(value), text)]
    pieces, done = [], 0
    for start, end in sorted(spans):
        if end > done:
            pieces += [text[done:start], MASK, "\n" * text.count("\n", max(start, done), end)]
            done = end
    return "".join([*pieces, text[done:]])


def _written_out(text: str) -> list[Found]:
    """In `password = read()`, what follows the name is only code."""
    candidates = find_secrets(text)
    if not candidates:
        return []
    from pygments.lexers.python import PythonLexer  # slow to import
    from pygments.token import Comment, Number, String

    tokens = list(PythonLexer().get_tokens_unprocessed(text))
    starts = [start for start, _, _ in tokens]

    def is_literal(found: Found) -> bool:
        kind = tokens[bisect.bisect_right(starts, found.start) - 1][1]
        return kind in String or kind in Comment or kind in Number

    return list(filter(is_literal, candidates))
