"""Keeps count of one pass over a loader, in memory that does not grow with the dataset."""

from typing import Any

from nbdist.protocol.loaders import HEAD, Epoch, Loader, WorkerOutput, stride_for
from nbdist.protocol.records import Frame
from nbdist.rank.introspect.tensors import unobserved
from nbdist.rank.loaders.contents import row_fingerprints, selections
from nbdist.rank.loaders.draws import Rows

STREAMED_ROWS = 2048  # of an iterable dataset are fingerprinted in each epoch
STREAMED_BATCHES = 256


class EpochTally:
    def __init__(self, loader: Any, described: Loader, loop: Frame | None) -> None:
        self.loader = described
        self.number = 0  # given once it is known to be trained on
        self.batches = self.backwards = self.steps = self.optimizers = 0
        self.exhausted = False
        self.length: int | None = None  # in batches, if the script has asked
        self._loop = loop
        self._rows = self._repeated = self._repeated_last = 0
        self._head: list[int] = []
        self._batch_size = loader.batch_size
        self._selections, _ = selections(loader.dataset)
        size = described.dataset.size if described.dataset else 0
        self._stride = stride_for(size)
        self._sampled = bytearray(-(-size // self._stride))
        self._workers: list[list[list[int]]] = [[] for _ in range(loader.num_workers or 1)]

    def add_rows(self, rows: Rows) -> None:
        self.batches += 1
        if rows is None:
            return
        for indices in self._selections:
            rows = _select(indices, rows)
        self._count(rows)
        self._repeated += self._repeated_last  # the last batch may be padded
        self._repeated_last = 0
        stride, sampled = self._stride, self._sampled
        for place in [row // stride for row in rows if row % stride == 0]:
            if 0 <= place < len(sampled):
                self._repeated_last += sampled[place]
                sampled[place] = 1

    def add_streamed(self, batch: Any) -> None:
        """Workers take turns. Once one has ended, mistaking the others hides no repetition."""
        worker = self._workers[self.batches % len(self._workers)]
        self.batches += 1
        if self._rows < STREAMED_ROWS and self.batches <= STREAMED_BATCHES:
            with unobserved():
                rows = row_fingerprints(batch, self._batch_size)
            self._count(rows)
            if rows:
                worker.append(rows)

    def _count(self, rows: list[int]) -> None:
        if self._rows < HEAD:
            self._head += rows[: HEAD - self._rows]
        self._rows += len(rows)

    def note(self, step: int) -> Epoch:
        """A trainer that knows the loader's length stops short of the StopIteration."""
        workers = (
            WorkerOutput(
                tuple(hash(tuple(rows)) for rows in batches),
                tuple(row for rows in batches for row in rows),
            )
            for batches in self._workers
            if batches
        )
        return Epoch(
            self.loader,
            self.number,
            self._loop,
            complete=self.exhausted or self.batches == self.length,
            batches=self.batches,
            rows=self._rows,
            head=tuple(self._head),
            step=step,
            optimizers=self.optimizers,
            sampled=bytes(self._sampled),
            repeated=self._repeated,
            workers=tuple(workers),
        )


def _select(indices: Any, rows: list[int]) -> list[int]:
    if hasattr(indices, "tolist"):
        with unobserved():
            return list(indices[rows].tolist())
    return [int(indices[row]) for row in rows]
