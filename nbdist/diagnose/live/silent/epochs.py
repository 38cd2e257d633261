"""Brings together what the ranks drew in the same epoch of the same loader."""

from collections import defaultdict
from collections.abc import Hashable
from math import prod
from typing import NamedTuple

from nbdist.protocol.loaders import ACCELERATE, Epoch, Loader, Sampler
from nbdist.protocol.records import Frame
from nbdist.protocol.verdict import Confidence
from nbdist.state import RankState, RunState

Drawn = dict[int, Epoch]  # by rank


class Fault(NamedTuple):
    summary: str
    fix: str
    where: Frame | None
    confidence: Confidence = "proven"


def epochs_of(state: RunState) -> list[Drawn]:
    """Oldest first, and only those of which no rank's note may still be on its way."""
    epochs: dict[Hashable, Drawn] = defaultdict(dict)
    for rank in state.ranks:
        for note in rank.noted(Epoch):
            epochs[str(note.loader.where), note.number][rank.rank] = note
    return [drawn for drawn in epochs.values() if all(_has_told(r, drawn) for r in state.ranks)]


def _has_told(rank: RankState, drawn: Drawn) -> bool:
    """A rank may have no loader, as the middle of a pipeline has none."""
    if rank.rank in drawn or rank.phase == "finished":
        return True
    return rank.step > first_of(drawn).step + 1


def first_of(drawn: Drawn) -> Epoch:
    return next(iter(drawn.values()))


def distinct(drawn: Drawn) -> Drawn:
    """One of each set of ranks that draw the same rows in the same order, and so share a batch."""
    length = min(len(epoch.head) for epoch in drawn.values())
    ranks = {(e.head[:length], e.loader.dataset): rank for rank, e in reversed(drawn.items())}
    return {rank: drawn[rank] for rank in sorted(ranks.values())}


def sharders(loader: Loader) -> list[Sampler]:
    """The samplers that keep only a part of what they are given, the outermost first."""
    return [sampler for sampler in loader.samplers if (sampler.shards or 1) > 1]


def shard_count(loader: Loader) -> int:
    return prod(sampler.shards or 1 for sampler in loader.samplers)


def is_prepared(loader: Loader) -> bool:
    return any(sampler.name == ACCELERATE for sampler in loader.samplers)


def line_of(sampler: Sampler, loader: Loader) -> Frame | None:
    return sampler.where or loader.where
