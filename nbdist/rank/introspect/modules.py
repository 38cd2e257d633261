"""Reads the loaded modules without waking the lazy ones."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any


def names_in(module: object) -> dict[str, Any]:
    """Its globals. `sys.modules` may also hold an object that has none."""
    with contextlib.suppress(AttributeError):
        names = object.__getattribute__(module, "__dict__")
        if isinstance(names, dict):
            return names
    return {}


def module_text(name: str, attribute: str) -> str | None:
    """Such as its `__file__` or its `__version__`."""
    value = names_in(sys.modules.get(name)).get(attribute)
    if isinstance(value, str):
        return value
    return None


def loaded_files(modules: Iterable[str]) -> Iterator[str]:
    return filter(None, (module_text(name, "__file__") for name in modules))
