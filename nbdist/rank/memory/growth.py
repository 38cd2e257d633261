"""Notices memory that grows step after step."""

import sys
from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from nbdist.protocol.memory import Growth
from nbdist.protocol.user_code import frame_at
from nbdist.rank.memory.leaks import LeakFinder, measure_piles
from nbdist.rank.memory.live_storages import LiveStorages, Site

NOTABLE = 16 * 2**10  # bytes a step; a list of losses is no leak
RISES = 3


class Reading(NamedTuple):
    tensors: int  # compared first, because bytes also rise and fall with the batch's length
    size: int
    step: int


class _Probe(NamedTuple):
    size: int
    piles: LeakFinder
    sites: Counter[Site]


class GrowthWatch:
    """Follows the latest streak of steps in which memory never fell."""

    def __init__(self) -> None:
        self._first = self._last = Reading(0, 0, 0)
        self._rises = self._last_rise = self._next_probe = 0
        self._probe: _Probe | None = None
        self._culprits = Growth(0, 0)

    def after_step(self, reading: Reading, ledger: LiveStorages | None) -> None:
        before, self._last = self._last, reading
        if not before.step or reading[:2] < before[:2]:
            if self._probe is not None:  # a false alarm
                self._next_probe = 2 * reading.step
            self._first, self._rises, self._probe = reading, 0, None
            self._culprits = Growth(0, 0)
        elif reading[:2] > before[:2]:
            self._rises, self._last_rise = self._rises + 1, reading.step
            if self._rises >= RISES - 1 and reading.step >= self._next_probe and self._notable():
                self._look_closer(ledger)

    @property
    def growth(self) -> Growth | None:
        first, last = self._first, self._last
        if self._rises < RISES or not self._notable():
            return None
        usual_gap = (self._last_rise - first.step) / self._rises
        levelled_off = last.step - self._last_rise > 2 * usual_gap
        # The same tensors may only be getting longer, as with batches sorted by length.
        piling_up = last.tensors - first.tensors >= RISES or self._culprits.kept_at is not None
        if levelled_off or not piling_up:
            return None
        return replace(self._culprits, size=last.size - first.size, steps=last.step - first.step)

    def _notable(self) -> bool:
        return self._last.size - self._first.size >= NOTABLE * (self._last.step - self._first.step)

    def _look_closer(self, ledger: LiveStorages | None) -> None:
        """Compare two steps. That is slow, so it is done ever more rarely."""
        now = _Probe(self._last.size, measure_piles(sys._getframe(1)), _by_site(ledger))
        before, self._probe = self._probe, now
        if before is not None:
            self._culprits, self._probe = _culprits(before, now), None
            self._next_probe = 2 * self._last.step


def _by_site(ledger: LiveStorages | None) -> Counter[Site]:
    sizes = Counter[Site]()
    if ledger is not None:
        with ledger.lock:
            for block in ledger.now():
                if block.site is not None:
                    sizes[block.site] += block.size
    return sizes


def _culprits(before: _Probe, now: _Probe) -> Growth:
    sites = (now.sites - before.sites).most_common(1)
    made_at = None
    if sites:
        made_at = frame_at(*sites[0][0])
    graphs, sizes = now.piles.nodes - before.piles.nodes, now.piles.sizes - before.piles.sizes
    heavy = [line for line, size in sizes.most_common(1) if 2 * size >= now.size - before.size]
    kept_at = next(iter(heavy or [line for line, _ in graphs.most_common(1)]), None)
    return Growth(0, 0, made_at, kept_at, graph=kept_at in graphs)
