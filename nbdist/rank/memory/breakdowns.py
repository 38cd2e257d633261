"""Sums a ledger's blocks by part, by module and by line."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, get_args

from nbdist.protocol.memory import Breakdown, Holding, LargeTensor, Part
from nbdist.protocol.user_code import frame_at
from nbdist.rank.introspect.tensors import short_dtype
from nbdist.rank.memory.live_storages import Block

LARGEST = 8
SMALL_MODULE = 0.002  # of the total

Path = tuple[str, ...]


def parts_of(blocks: Sequence[Block]) -> dict[Part, int]:
    sums = Counter[Part]()
    for block in blocks:
        sums[block.part] += block.size
    return {part: sums[part] for part in get_args(Part) if sums[part]}


def breakdown(position: str, blocks: Sequence[Block], paths: Mapping[Any, Path]) -> Breakdown:
    blocks = [block for block in blocks if block.size]
    return Breakdown(position, parts_of(blocks), _holdings(blocks, paths), _largest(blocks, paths))


def _holdings(blocks: Sequence[Block], paths: Mapping[Any, Path]) -> tuple[Holding, ...]:
    own, within = Counter[tuple[Path, Part]](), Counter[Path]()
    for block in blocks:
        own[paths.get(block.module, ()), block.part] += block.size
    for (path, _), size in own.items():
        for depth in range(len(path) + 1):
            within[path[:depth]] += size
    kept = Counter[tuple[Path, Part]]()
    for (path, part), size in own.items():
        while within[path] < SMALL_MODULE * within[()]:
            path = path[:-1]
        kept[path, part] += size
    return tuple(Holding(path, part, size) for (path, part), size in sorted(kept.items()))


def _largest(blocks: Sequence[Block], paths: Mapping[Any, Path]) -> tuple[LargeTensor, ...]:
    alike: dict[object, list[Block]] = {}
    for block in sorted((block for block in blocks if block.dtype), key=lambda block: block.born):
        key = (block.size, block.shape, block.dtype, block.part, block.site)
        alike.setdefault(key, []).append(block)
    groups = sorted(alike.values(), key=lambda group: -group[0].size * len(group))[:LARGEST]
    return tuple(_describe(group[0], len(group), paths) for group in groups)


def _describe(block: Block, count: int, paths: Mapping[Any, Path]) -> LargeTensor:
    owner = ".".join(filter(None, (*paths.get(block.module, ())[1:], block.name)))
    dtype = short_dtype(block)
    made_at = None
    if block.site:
        made_at = frame_at(*block.site)
    return LargeTensor(block.size, count, block.shape, dtype, block.part, owner, made_at)
