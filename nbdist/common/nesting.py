"""Nested settings as one flat table."""

from collections.abc import Iterator, Mapping
from enum import Enum
from itertools import islice
from pathlib import PurePath

from nbdist.common.wording import clip

MOST_SETTINGS = 2000
DEEPEST = 8
LONGEST_VALUE = 2000  # characters

_PLAIN = (str, int, float, PurePath, type(None))


def flattened(settings: Mapping[str, object]) -> dict[str, str]:
    """Such as `{"optimizer.lr": "0.1"}`. Of an unknown object, only its type's name is read."""
    found = islice(_leaves(settings, "", DEEPEST), MOST_SETTINGS)
    return {name.removeprefix("."): clip(text, LONGEST_VALUE) for name, text in found if name}


def _leaves(value: object, name: str, depth: int) -> Iterator[tuple[str, str]]:
    if hasattr(type(value), "__dataclass_fields__"):
        value = getattr(value, "__dict__", value)
    if isinstance(value, list | tuple) and not all(isinstance(item, _PLAIN) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, Mapping) and value and depth:
        for key, item in value.items():
            yield from _leaves(item, f"{name}.{key}", depth - 1)
    else:
        yield name, _text(value)


def _text(value: object) -> str:
    if isinstance(value, Enum):
        return str(value.value)
    if isinstance(value, _PLAIN) or type(value).__name__ in ("dtype", "device"):
        return str(value)
    if isinstance(value, set | frozenset):  # whose order changes from run to run
        return f"[{', '.join(sorted(map(_text, value)))}]"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_text, value[:LONGEST_VALUE]))}]"
    return f"<{type(value).__name__}>"
