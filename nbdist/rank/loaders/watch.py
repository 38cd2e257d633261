"""Hooks the iterator that every DataLoader uses, whichever library made it."""

import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from nbdist.protocol.loaders import ShortBatch
from nbdist.protocol.records import Frame
from nbdist.rank.core.observer import Observer
from nbdist.rank.introspect.frames import outwards
from nbdist.rank.loaders.coverage import Coverage
from nbdist.rank.loaders.draws import Draws, Reader, Rows
from nbdist.rank.loaders.epochs import EpochTally

FEATURE = "Following what DataLoaders yield"

_ACCELERATE = "/accelerate/data_loader.py"

Followed = tuple[Draws, EpochTally | None]


class LoaderWatch(Observer):
    def install(self) -> None:
        self._coverage = Coverage(self.runtime)
        self._followed: weakref.WeakKeyDictionary[Any, Followed] = weakref.WeakKeyDictionary()
        self._shortened: set[Frame | None] = set()
        self._broken = False
        hooks: dict[str, Callable[..., Any]] = {
            "__init__": self._begin,
            "_reset": self._begin,
            "_next_index": self._request,
            "__next__": self._next,
        }
        for method, hook in hooks.items():
            path = f"_BaseDataLoaderIter.{method}"
            self.runtime.patch("torch.utils.data.dataloader", path, hook, FEATURE)

    def _safely(self, function: Callable[..., Any], *args: Any) -> None:
        """Samplers, datasets and batches are the user's own, and may be anything."""
        if self._broken or not self.runtime.in_script:
            return
        try:
            function(*args)
        except Exception as error:
            self.runtime.switch_off(FEATURE, error)
            self._broken = True

    def _begin(
        self, call: Callable[..., Any], /, iterator: Any, loader: Any, *args: Any, **kwargs: Any
    ) -> None:
        call(iterator, loader, *args, **kwargs)
        self._safely(self._follow, iterator, loader)

    def _follow(self, iterator: Any, loader: Any) -> None:
        draws = Draws(loader, self._coverage.line_of(loader))
        self._followed[iterator] = draws, self._coverage.begin(iterator, loader)

    def _request(self, call: Callable[..., Any], /, iterator: Any) -> Any:
        index = call(iterator)
        if followed := self._followed.get(iterator):
            self._safely(followed[0].request, index)
        return index

    def _next(self, call: Callable[..., Any], /, iterator: Any) -> Any:
        followed = self._followed.get(iterator)
        if followed is None:
            return call(iterator)
        try:
            batch = call(iterator)
        except StopIteration:
            self._safely(self._exhausted, *followed)
            raise
        except Exception:
            followed[0].take()  # the script may skip a batch that could not be loaded
            raise
        self._safely(self._hand_over, *followed, batch)
        return batch

    def _exhausted(self, draws: Draws, tally: EpochTally | None) -> None:
        held = draws.release()
        self._announce(draws, held)
        if not held:
            self.runtime.notify("loader_ran_out")
        if tally is not None:
            tally.exhausted = True
            if not held:  # or the backward of its last batch is yet to come
                self._coverage.end(tally)

    def _hand_over(self, draws: Draws, tally: EpochTally | None, batch: Any) -> None:
        if draws.reader is None:
            draws.reader = _reader(sys._getframe(1))
            if tally is not None and draws.reader != "direct":
                self._coverage.read_by_accelerate(tally, dealt_out=draws.reader == "deals out")
        rows = draws.take()
        self._coverage.drew(tally, rows, batch, streamed=draws.streamed)
        if not draws.in_order or draws.reader == "deals out":
            rows = None
        if draws.reader == "reads ahead":
            self._announce(draws, draws.release())
            draws.hold(rows)
        else:
            self._announce(draws, [rows])

    def _announce(self, draws: Draws, batches: list[Rows]) -> None:
        for rows in batches:
            self.runtime.notify("batch_drawn", rows)
            if rows is not None:
                self._note_size(draws, len(rows))

    def _note_size(self, draws: Draws, rows: int) -> None:
        """A pipeline breaks at the first short batch of a loader, if at any."""
        draws.usual_rows = draws.usual_rows or rows
        if rows < draws.usual_rows and draws.made_at not in self._shortened:
            self._shortened.add(draws.made_at)
            number, _ = self.runtime.collectives.drawn
            self.runtime.emit(ShortBatch(rows, draws.usual_rows, draws.made_at, number))

    def before_backward(self, tensors: Any) -> None:
        self._coverage.backward_began()

    def after_step(self, optimizer: Any) -> None:
        self._coverage.stepped(optimizer)

    def finished(self) -> None:
        self._coverage.end_all()


def _reader(frame: FrameType) -> Reader:
    """accelerate reads one batch ahead, or else joins several and deals them out to the ranks."""
    caller = next(outwards(frame)).f_code
    if not caller.co_filename.endswith(_ACCELERATE):
        return "direct"
    return "reads ahead" if caller.co_name == "__iter__" else "deals out"
