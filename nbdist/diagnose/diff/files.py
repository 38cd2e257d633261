"""Matches the files of two runs, and compares their text."""

import difflib
import json
import re
import zlib
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import PurePath

from nbdist.common.grouping import shared_start
from nbdist.common.masking import MASK
from nbdist.common.nesting import flattened
from nbdist.common.wording import clip, counted
from nbdist.diagnose.diff.result import Difference
from nbdist.state import RunState

MOST_LINES = 40  # of one file's diff
LONGEST_LINE = 200


def paired(ours: Sequence[str], theirs: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Paths with the same name, and the longest common ending first: a project may have moved."""
    by_name: dict[str, tuple[list[str], list[str]]] = {}
    for side, paths in enumerate((ours, theirs)):
        for path in paths:
            by_name.setdefault(PurePath(path).name, ([], []))[side].append(path)
    for name, (left, right) in by_name.items():
        common = {pair: _common_ending(*pair) for pair in product(left, right)}
        for a, b in sorted(common, key=lambda pair: -common[pair]):
            alone = len(common) == 1 and name != "__init__.py"
            if a in left and b in right and (alone or a == b or common[a, b] > 1):
                left.remove(a)
                right.remove(b)
                yield a, b


def _common_ending(ours: str, theirs: str) -> int:
    """In parts of the path."""
    return shared_start(ours.split("/")[::-1], theirs.split("/")[::-1])


def pair_name(ours: str, theirs: str) -> str:
    names = dict.fromkeys(_short_name(path) for path in (ours, theirs))
    return " → ".join(names)


def _short_name(path: str) -> str:
    parts = PurePath(path).parts
    if parts[-1].startswith("__"):
        return "/".join(parts[-2:])
    return parts[-1]


def code_differences(a: RunState, b: RunState) -> Iterator[Difference]:
    """A file that only one run loaded shows in the diff of the file that imports it."""
    ours, theirs = [*a.sources, *a.source_checksums], [*b.sources, *b.source_checksums]
    pairs = list(paired(ours, theirs))
    taken = {path for pair in pairs for path in pair}
    if ours and theirs and not taken & {ours[0], theirs[0]}:  # the script has another name
        pairs.insert(0, (ours[0], theirs[0]))
    for our, their in pairs:
        name = pair_name(our, their)
        if our in a.sources and their in b.sources:
            yield from text_difference("code", name, a.sources[our], b.sources[their])
        elif (sums := (_checksum(a, our), _checksum(b, their)))[0] != sums[1]:
            yield Difference("code", f"{name} (too large to show)", *sums)


def _checksum(state: RunState, path: str) -> str:
    if path in state.sources:
        return f"checksum {zlib.crc32(state.sources[path].encode(errors='replace')):08x}"
    return f"checksum {state.source_checksums[path]:08x}"


def text_difference(section: str, name: str, ours: str, theirs: str) -> Iterator[Difference]:
    if ours == theirs:
        return
    diff = difflib.unified_diff(ours.splitlines(), theirs.splitlines(), n=1, lineterm="")
    lines = [clip(line, LONGEST_LINE) for line in diff][2:]
    shown = lines[:MOST_LINES]
    removed, added = ("\n".join(s[1:] for s in shown if s.startswith(sign)) for sign in "-+")
    if len(lines) > MOST_LINES:
        shown.append(f"… and {counted(len(lines) - MOST_LINES, 'more line')}")
    if lines:
        yield Difference(section, name, removed, added, "\n".join(shown))


def parsed_config(path: str, text: str) -> dict[str, str] | None:
    """None for another language than JSON or YAML, and for a file with a mistake."""
    import yaml

    config = None
    try:
        if path.endswith(".json"):
            config = json.loads(text)
        elif path.endswith((".yaml", ".yml")):  # where a bare mask would be an alias
            config = yaml.safe_load(re.sub(rf"(?<=\s){re.escape(MASK)}", "masked", text))
    except (ValueError, RecursionError, yaml.YAMLError):
        return None
    if isinstance(config, dict):
        return flattened(config)
    return None
