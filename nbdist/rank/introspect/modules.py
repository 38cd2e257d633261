"""Reads the loaded modules without waking the lazy ones."""

import sys
from collections.abc import Iterable, Iterator


def module_text(name: str, attribute: str) -> str | None:
    """Such as its `__file__` or its `__version__`."""
    try:
        value = object.__getattribute__(sys.modules.get(name), "__dict__").get(attribute)
    except AttributeError:
        return None
    if isinstance(value, str):
        return value
    return None


def loaded_files(modules: Iterable[str]) -> Iterator[str]:
    return filter(None, (module_text(name, "__file__") for name in modules))
