"""The names of weights, which wrappers change by adding parts."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable

# What DDP, torch.compile, FSDP, activation checkpointing and peft add.
WRAPPER_PARTS = frozenset(
    {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module"}
    | {"base_layer", "default"}
)
MOST_CANDIDATES = 256  # for one name


@functools.lru_cache(maxsize=4096)
def unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPER_PARTS)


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
