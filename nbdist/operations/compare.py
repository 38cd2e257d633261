"""Groups ranks by the value of an expression. Only digests and differences reach the kernel."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from nbdist.cluster.core import ClusterCore
from nbdist.cluster.requests import Request
from nbdist.common.grouping import group_by_value
from nbdist.common.wording import listed, name_ranks, ranks_that, sentence
from nbdist.diagnose.live.aborts import abort_warnings
from nbdist.errors import NbdistError, RankError
from nbdist.protocol.compare import Leaf, Piece, ValueDigest

LOAN = 1 << 22  # elements that the first group lends to the others at a time
MAX_DETAILED = 16  # groups
MAX_UNREAD = 4  # paths that are named


@dataclass
class Difference:
    """A part of the value in which a group differs from the first group."""

    path: str  # empty for the value itself
    value: str
    expected: str  # what the first group has
    largest: float | None = None  # absolute; None where there is no difference to take


@dataclass
class EqualRanks:
    """Ranks whose values are equal, bit for bit."""

    ranks: list[int]
    summary: str
    devices: list[str]
    nans: int
    infs: int
    differences: list[Difference] = field(default_factory=list)  # the largest first

    @property
    def largest_difference(self) -> float | None:
        return max((d.largest for d in self.differences if d.largest is not None), default=None)


@dataclass
class Comparison:
    expression: str
    groups: list[EqualRanks]  # the largest first
    errors: dict[int, str]  # for each rank that has no value, why
    notes: list[str]
    unread: list[str] = field(default_factory=list)  # the paths of parts that were not compared

    @property
    def same(self) -> bool:
        return len(self.groups) == 1 and not self.errors and not self.unread


def compare_ranks(cluster: ClusterCore, expression: str) -> Comparison:
    expression = expression.strip()
    _check(expression)
    try:
        request = cluster.request("portray", {"code": expression}, None)
        portraits, errors = _portraits(cluster, request)
        groups = _grouped(portraits)
        notes = [*request.caveats, *_caveats(cluster, portraits, len(groups))]
        if len(groups) > 1:
            notes += _measure(cluster, groups[:MAX_DETAILED])
        unread = list(dict.fromkeys(path for p in portraits.values() for path in p.unread))
        if unread:
            notes.append(_not_compared([path or expression for path in unread]))
        return Comparison(expression, groups, errors, notes, unread)
    finally:
        with contextlib.suppress(NbdistError):
            cluster.request("forget_portrait", {}, None)


def _not_compared(paths: list[str]) -> str:
    named = listed(paths, most=MAX_UNREAD)
    return (
        f"The contents of {named} could not be read. For a sharded weight, compare the parameter "
        "or its module; for an object, its attributes, as in vars(x)."
    )


def _check(expression: str) -> None:
    try:
        compile(expression, "<expression>", "eval")
    except (SyntaxError, ValueError):
        raise NbdistError(
            f"{expression!r} is not a Python expression; try one like model.lm_head.weight."
        ) from None


def _portraits(
    cluster: ClusterCore, request: Request
) -> tuple[dict[int, ValueDigest], dict[int, str]]:
    portraits, errors = {}, {}
    for rank in range(len(cluster.state.ranks)):
        reply = request.replies.get(rank)
        if reply is None or not reply.answered:
            if cluster.state.ranks[rank].alive:
                errors[rank] = "did not answer"
            else:
                errors[rank] = "gone"
        elif reply.error is not None:
            errors[rank] = f"{reply.error.type}: {reply.error.message}"
        else:
            portraits[rank] = msgspec.convert(reply.value, ValueDigest)
    if not portraits:
        raise RankError(
            "; ".join(f"{name_ranks(r)}: {text}" for text, r in group_by_value(errors).items())
        )
    return portraits, errors


def _grouped(portraits: dict[int, ValueDigest]) -> list[EqualRanks]:
    digests = {rank: portrait.digest for rank, portrait in portraits.items()}
    groups = []
    for ranks in group_by_value(digests).values():
        first = portraits[ranks[0]]
        devices = dict.fromkeys(device for rank in ranks for device in portraits[rank].devices)
        groups.append(EqualRanks(ranks, first.summary, list(devices), first.nans, first.infs))
    return sorted(groups, key=lambda group: (-len(group.ranks), bool(group.nans)))


def _caveats(cluster: ClusterCore, portraits: dict[int, ValueDigest], groups: int) -> Iterator[str]:
    with cluster.lock:
        waiting = cluster.state.waiting
        moving = [r.rank for r in cluster.state.ranks if r.busy and r.rank not in waiting]
        aborts = abort_warnings(cluster.state)
    yield from aborts
    if moving and groups > 1:
        yield (
            f"{sentence(ranks_that(moving, 'is', 'are'))} running, so the values may come from "
            "different steps; %dist_interrupt pauses the ranks."
        )
    if any(portrait.sharded for portrait in portraits.values()):
        yield "Of a sharded tensor, each rank shows its own shard; shards are meant to differ."
    if groups > MAX_DETAILED:
        yield f"Differences are measured for the first {MAX_DETAILED} of {groups} groups."


def _measure(cluster: ClusterCore, groups: list[EqualRanks]) -> list[str]:
    """Fill in how each group differs from the first, and say what could not be measured."""
    lender, *others = speakers = [group.ranks[0] for group in groups]
    portrayed = cluster.ask("portrayed_leaves", list[Leaf], speakers)
    leaves = {rank: {leaf.path: leaf for leaf in portrayed[rank]} for rank in speakers}
    found = {rank: _differences(leaves[rank], leaves[lender]) for rank in others}
    wanted = {
        rank: {path for path in found[rank] if _measurable(leaves[rank], leaves[lender], path)}
        for rank in others
    }
    elsewhere: set[int] = set()
    for pieces in _loans([leaf for leaf in portrayed[lender] if _wanted(leaf, wanted)]):
        file = cluster.ask("lend_pieces", str, [lender], pieces=pieces)[lender]
        for rank in set(others) - elsewhere:
            own = [piece if piece.path in wanted[rank] else None for piece in pieces]
            gaps: Any = cluster.ask("measure_pieces", object, [rank], pieces=own, file=file)[rank]
            if gaps is None:
                elsewhere.add(rank)
            for piece, gap in zip(filter(None, own), gaps or (), strict=False):
                difference = found[rank][piece.path]
                difference.largest = max(gap, difference.largest or 0.0)
    for group in groups[1:]:
        differences = found[group.ranks[0]].values()
        group.differences = sorted(differences, key=lambda d: -(d.largest or 0.0))
    apart = f"{sentence(name_ranks(elsewhere))} and rank {lender} are on different machines"
    if not elsewhere:
        return []
    return [f"{apart}, so the size of their differences is unavailable."]


def _wanted(leaf: Leaf, wanted: dict[int, set[str]]) -> bool:
    return any(leaf.path in paths for paths in wanted.values())


def _differences(ours: dict[str, Leaf], theirs: dict[str, Leaf]) -> dict[str, Difference]:
    found = {}
    for path in theirs | ours:
        mine, other = ours.get(path), theirs.get(path)
        if mine is None or other is None or mine.digest != other.digest:
            found[path] = difference = Difference(path, _text(mine), _text(other))
            if mine and other and mine.number is not None and other.number is not None:
                gap = abs(mine.number - other.number)
                difference.largest = None if math.isnan(gap) else gap
    return found


def _text(leaf: Leaf | None) -> str:
    if leaf is None:
        return "absent"
    return leaf.text + (f", {leaf.nans:,} NaN" if leaf.nans and leaf.shape else "")


def _measurable(ours: dict[str, Leaf], theirs: dict[str, Leaf], path: str) -> bool:
    mine, other = ours.get(path), theirs.get(path)
    if mine is None or other is None or mine.sharded or other.sharded:
        return False
    return mine.shape is not None and mine.shape == other.shape


def _loans(leaves: list[Leaf]) -> Iterator[list[Piece]]:
    pieces: list[Piece] = []
    lent = 0
    for leaf in leaves:
        count = math.prod(leaf.shape or ())
        for start in range(0, count, LOAN):
            pieces.append(Piece(leaf.path, start, min(count, start + LOAN)))
            lent += pieces[-1].stop - start
            if lent >= LOAN:
                yield pieces
                pieces, lent = [], 0
    if pieces:
        yield pieces
