"""Tab completion and `name?` for a cell, from the variables that it would see."""

import builtins
import contextlib
import inspect
import keyword
import re
import textwrap
from collections.abc import Callable, Mapping
from typing import Any

from nbdist.common.wording import clip

# Attributes and plain subscripts, but no calls: completing must not run the user's functions.
NAME = r"""[A-Za-z_]\w*(?:\.[A-Za-z_]\w*|\[(?:-?\d+|'[^'\\]*'|"[^"\\]*")\])*"""
MOST_COMPLETIONS = 500

_ATTRIBUTE = re.compile(rf"(?<![\w.)\]])({NAME})\.(\w*)$")
_WORD = re.compile(r"(?<![\w.])(\w*)$")
_HELP = re.compile(rf"(?:(\?\??)({NAME})|({NAME})(\?\??))\s*")


def completions(text: str, namespace: Mapping[str, Any]) -> list[str]:
    """For the letters and digits with which `text` ends."""
    if attribute := _ATTRIBUTE.search(text):
        start = attribute[2]
        try:
            names = dir(eval(attribute[1], dict(namespace)))
        except Exception:  # it is only half typed
            return []
    elif word := _WORD.search(text):
        start, names = word[1], [*namespace, *vars(builtins), *keyword.kwlist]
    else:
        return []
    hidden = () if start.startswith("_") else ("_",)
    found = {name for name in names if name.startswith(start) and not name.startswith(hidden)}
    return sorted(found)[:MOST_COMPLETIONS]


def split_help(code: str) -> tuple[str, bool] | None:
    """If the last line is `name?`, the code with just `name` there, and whether it was `??`."""
    before, newline, last = code.rstrip().rpartition("\n")
    if asked := _HELP.fullmatch(last):
        return f"{before}{newline}{asked[2] or asked[3]}", (asked[1] or asked[4]) == "??"
    return None


def help_text(value: Any, *, with_source: bool) -> str:
    """As IPython shows it, which need not be installed where the rank runs."""
    is_definition = inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value)
    definition = value if is_definition else type(value)
    readers: dict[str, Callable[[], object]] = {
        "Type": lambda: type(value).__name__,
        "Signature": lambda: inspect.signature(getattr(value, "forward", value)),
        "Shape": lambda: f"{list(value.shape)} {value.dtype}",
        "Value": lambda: None if is_definition else clip(repr(value), 1000),
        "Length": lambda: len(value),
        "File": lambda: inspect.getsourcefile(inspect.unwrap(definition)),
        "Source": lambda: inspect.getsource(definition) if with_source else None,
        "Docstring": lambda: inspect.getdoc(value),
    }
    found = {}
    for name, read in readers.items():
        with contextlib.suppress(Exception):  # most objects have only some of these
            if (reading := read()) is not None:
                found[name] = str(reading).rstrip()
    if "Source" in found:
        found.pop("Docstring", None)
    return "\n".join(_labelled(name, text) for name, text in found.items())


def _labelled(name: str, text: str) -> str:
    if "\n" in text:
        return f"{name}:\n{textwrap.indent(text, '  ')}"
    return f"{name + ':':<11}{text}"
