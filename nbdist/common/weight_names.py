"""The names of weights, which wrappers change by adding parts."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable

# A model's own code may call a part `module` too, but gives none these names.
RESERVED_PARTS = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})
_WRAPPER_PARTS = RESERVED_PARTS | {"module"}
_CHECKPOINT_PARTS = _WRAPPER_PARTS | {"_forward_module", "base_layer", "default"}
MOST_CANDIDATES = 256  # for one name


def plain_name(name: str) -> str:
    """To be shown: without what DDP, torch.compile, FSDP and activation checkpointing add."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_PARTS)


@functools.lru_cache(maxsize=4096)
def unwrapped(name: str) -> str:
    """To be matched with a checkpoint's: also without what Lightning and peft add."""
    return ".".join(part for part in name.split(".") if part not in _CHECKPOINT_PARTS)


def same_but_for_nesting(names: Iterable[str], others: Iterable[str]) -> dict[str, str]:
    """For each name that has one, the other that only has more parts or fewer."""
    exact = {unwrapped(other): other for other in others}
    by_ending = defaultdict(list)
    for plain in exact:
        by_ending[_ending(plain)].append(plain)
    pairs = {}
    for name in names:
        plain = unwrapped(name)
        candidates = [plain, *by_ending[_ending(plain)][:MOST_CANDIDATES]]
        if found := next((c for c in candidates if c in exact and _is_nested(plain, c)), None):
            pairs[name] = exact[found]
    return pairs


def added_parts(name: str, other: str) -> str:
    """What `name` has and `other` lacks, as in `module.`."""
    left = other.split(".")
    added = []
    for part in reversed(name.split(".")):
        if left and part == left[-1]:
            left.pop()
        else:
            added.append(f"{part}.")
    return "".join(reversed(added))


def series_of(file_name: str) -> str:
    """A pattern for the files that differ from this one only in their numbers."""
    return re.sub(r"\d+", "*", file_name)


def _ending(name: str) -> tuple[str, ...]:
    return tuple(name.split(".")[-2:])


def _is_nested(name: str, other: str) -> bool:
    return not added_parts(name, other) or not added_parts(other, name)
