"""Which rows of the dataset are in the batch that an iterator of a DataLoader hands out."""

import operator
from collections import deque
from typing import Any, Literal

from nbdist.protocol.records import Frame
from nbdist.rank.loaders.samplers import is_streamed

Rows = list[int] | None
Reader = Literal["direct", "reads ahead", "deals out"]  # what stands between it and the script


class Draws:
    """Workers are given indices well before the script gets their batch."""

    def __init__(self, loader: Any, made_at: Frame | None) -> None:
        self.made_at = made_at
        self.reader: Reader | None = None  # known from the first batch on
        self.usual_rows = 0  # of the first batch
        self.streamed = is_streamed(loader.dataset)
        self.in_order = getattr(loader, "in_order", True) or not loader.num_workers
        self._requested: deque[Any] = deque(maxlen=4096)
        self._held: list[Rows] = []

    def request(self, index: Any) -> None:
        if not self.streamed:
            self._requested.append(_as_rows(index))  # a copy: a sampler may reuse its list

    def take(self) -> Rows:
        """The oldest request. It is that of the next batch, if batches come in order."""
        return self._requested.popleft() if self._requested else None

    def hold(self, rows: Rows) -> None:
        self._held.append(rows)

    def release(self) -> list[Rows]:
        """The batch that a wrapper which reads one ahead has kept back until now, if any."""
        held, self._held = self._held, []
        return held


def _as_rows(index: Any) -> Rows:
    """None for keys that are not numbers, and for those on a GPU, which would mean a wait."""
    if hasattr(index, "tolist") and not getattr(index, "is_cuda", False):
        index = index.tolist()
    if not isinstance(index, list | range):
        index = [index]
    if not index or getattr(index[0], "is_cuda", False):
        return None
    try:
        return list(map(operator.index, index))
    except TypeError:
        return None
