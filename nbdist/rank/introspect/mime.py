"""Values as MIME bundles, by the `_repr_*_` methods that IPython knows, without importing it."""

import base64
import contextlib
import io
import json
import sys
from collections.abc import Callable, Iterator
from typing import Any

MAX_TEXT = 50_000
MAX_RICH = 20_000_000

_METHODS = {
    "text/html": "_repr_html_",
    "text/markdown": "_repr_markdown_",
    "text/latex": "_repr_latex_",
    "image/svg+xml": "_repr_svg_",
    "image/png": "_repr_png_",
    "image/jpeg": "_repr_jpeg_",
}


def bundle_of(value: Any) -> dict[str, Any]:
    text = repr(value)
    if len(text) > MAX_TEXT:
        text = f"{text[:MAX_TEXT]}… ({len(text) - MAX_TEXT:,} more characters)"
    bundle = {"text/plain": text}
    if not isinstance(value, type):
        for mime, data in _rich_forms(value).items():
            if isinstance(data, bytes):
                sendable = base64.b64encode(data).decode()
            else:
                sendable = data
            if sendable and len(sendable) <= MAX_RICH and "widget" not in mime:
                bundle[mime] = sendable
    return bundle


def _rich_forms(value: Any) -> dict[str, Any]:
    kind = type(value)
    if hasattr(kind, "savefig"):
        value.savefig(picture := io.BytesIO(), format="png", bbox_inches="tight")
        return {"image/png": picture.getvalue()}
    if hasattr(kind, "to_plotly_json") and hasattr(kind, "add_trace"):
        return {"application/vnd.plotly.v1+json": json.loads(value.to_json())}
    forms = {mime: _data(getattr(value, m)()) for mime, m in _METHODS.items() if hasattr(kind, m)}
    if hasattr(kind, "_repr_mimebundle_"):
        forms |= _data(value._repr_mimebundle_(include=None, exclude=None)) or {}
    return forms


def _data(result: Any) -> Any:
    if isinstance(result, tuple):  # it may come with metadata
        return result[0]
    return result


@contextlib.contextmanager
def new_figures() -> Iterator[Callable[[], list[Any]]]:
    """Gives a function that lists the pyplot figures made in the block, which closes them."""

    def numbers() -> list[int]:
        pyplot = sys.modules.get("matplotlib.pyplot")
        return pyplot.get_fignums() if pyplot else []

    def made() -> list[Any]:
        return [sys.modules["matplotlib.pyplot"].figure(n) for n in numbers() if n not in before]

    before = numbers()
    try:
        yield made
    finally:
        for figure in made():
            sys.modules["matplotlib.pyplot"].close(figure)
