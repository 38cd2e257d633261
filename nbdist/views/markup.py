"""HTML in which every string is text unless it was built here."""

import re
from collections.abc import Iterable
from functools import cache
from html import escape
from importlib.resources import files
from typing import TypeAlias


class Html(str):
    """Markup that needs no more escaping."""


Content: TypeAlias = "str | Iterable[Content] | None"


def joined(*content: Content) -> Html:
    return Html("".join(map(_rendered, content)))


def tag(selector: str, *content: Content, **attributes: object) -> Html:
    """`tag("p.note", text, data_tone="bad")`. Attributes that are None are left out."""
    name, *classes = selector.split(".")
    written = "".join(
        f' {key.replace("_", "-")}="{escape(str(value))}"'
        for key, value in {"class": " ".join(classes) or None, **attributes}.items()
        if value is not None
    )
    if name in ("img", "input", "meta"):
        closing = ""
    else:
        closing = f"{joined(*content)}</{name}>"
    return Html(f"<{name}{written}>{closing}")


def spaced(content: Iterable[Content], separator: str = " ") -> Html:
    """Keep pieces apart even where a notebook strips the styles."""
    return Html(joined(separator).join(filter(None, map(_rendered, content))))


def prose(text: str) -> Html:
    """Set what is between backticks as code."""
    pieces = re.split(r"`([^`\n]+)`", text)
    return joined(tag("code", piece) if i % 2 else piece for i, piece in enumerate(pieces))


@cache
def asset(name: str) -> Html:
    return Html((files("nbdist.views") / "static" / name).read_text(encoding="utf-8"))


def _rendered(content: Content) -> str:
    if isinstance(content, Html):
        return content
    if isinstance(content, str):
        return escape(content, quote=False)
    return "".join(map(_rendered, content or ()))
