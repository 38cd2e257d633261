"""Which storages are alive, and which were at the peak."""

import threading
import weakref
from array import array
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from nbdist.protocol.memory import Part

PROFILE_POINTS = 200_000

Site = tuple[str, int, str]  # file, line, function


@dataclass(slots=True)
class Block:
    """One storage, for as long as it keeps its size."""

    size: int
    part: Part
    shape: tuple[int, ...] = ()
    dtype: Any = None
    site: Site | None = None  # the user's line that made it
    module: int | None = None  # the id of the module that made it, or that owns it
    name: str = ""  # within that module, for a parameter and what belongs to one
    born: int = 0

    @classmethod
    def of(cls, storage: Any, tensor: Any, part: Part, *origin: Any) -> "Block":
        if tensor.is_nested:
            shape = ()
        else:
            shape = tuple(tensor.shape)
        return cls(storage.nbytes(), part, shape, tensor.dtype, *origin)


class _Watcher(weakref.ref[Any]):
    __slots__ = ("key",)
    key: int


class LiveStorages:
    """Hold `lock` while using it. Storages die on any thread, so deaths wait in a queue."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.live = self.peak = 0
        self.peak_position = "startup"
        self.requested = 0  # all bytes so far, freed since or not
        self.profile = array("q")
        self._between_points = False
        self._blocks: dict[int, Block] = {}  # by the storage's id
        self._watchers: dict[int, _Watcher] = {}
        self._dead: deque[_Watcher] = deque()
        self._clock = self._peak_at = 0
        self._gone_since_peak: list[Block] = []

    def __len__(self) -> int:
        return len(self._blocks)

    def sweep(self) -> None:
        while self._dead:
            key = self._dead.popleft().key
            del self._watchers[key]
            self._retire(self._blocks.pop(key))

    def find(self, storage: Any) -> Block | None:
        self.sweep()  # a dead storage's id may have been given to this one
        return self._blocks.get(id(storage))

    def enter(self, storage: Any, block: Block) -> None:
        """Record a new storage, or one that has changed its size."""
        key = id(storage)
        if (before := self.find(storage)) is not None:
            self._retire(before)
            block = replace(before, size=block.size)
        else:
            self._watchers[key] = _Watcher(storage, self._dead.append)
            self._watchers[key].key = key
        self._clock += 1
        self._blocks[key], block.born = block, self._clock
        self.live += block.size
        self.requested += block.size

    def mark(self, position: str, *, profiled: bool) -> None:
        """An operation has made all of its results. A run of unprofiled ones makes one point."""
        if self._between_points and not profiled and self.profile:
            self.profile[-1] = max(self.profile[-1], self.live)
        elif len(self.profile) < PROFILE_POINTS:
            self.profile.append(self.live)
        self._between_points = not profiled
        if self.live > self.peak:
            self._peak_here(position)

    def reset_peak(self, position: str) -> None:
        self.sweep()
        self._peak_here(position)
        self.profile, self.requested = array("q"), 0

    @contextmanager
    def keeping_peak(self) -> Iterator[None]:
        """Afterwards the peak, and what was alive then, are as before."""
        with self.lock:
            peak, position, blocks = self.peak, self.peak_position, self.at_peak()
        try:
            yield
        finally:
            with self.lock:
                self.peak, self.peak_position = peak, position
                self._peak_at, self._gone_since_peak = 0, blocks

    def now(self) -> list[Block]:
        self.sweep()
        return list(self._blocks.values())

    def at_peak(self) -> list[Block]:
        still_here = [block for block in self.now() if block.born <= self._peak_at]
        return still_here + self._gone_since_peak

    def _peak_here(self, position: str) -> None:
        self.peak, self._peak_at, self.peak_position = self.live, self._clock, position
        self._gone_since_peak.clear()

    def _retire(self, block: Block) -> None:
        self.live -= block.size
        if block.born <= self._peak_at:
            self._gone_since_peak.append(block)
