"""Hooks the iterator that every DataLoader uses, whichever library made it."""

import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from nbdist.rank.core.observer import Observer
from nbdist.rank.introspect.frames import outwards
from nbdist.rank.loaders.draws import Draws, Rows

FEATURE = "Following what DataLoaders yield"

_LOADERS = "torch.utils.data.dataloader"
_ACCELERATE = "/accelerate/data_loader.py"


class LoaderWatch(Observer):
    def install(self) -> None:
        self._draws: weakref.WeakKeyDictionary[Any, Draws] = weakref.WeakKeyDictionary()
        for method, hook in [
            ("__init__", self._begin),
            ("_reset", self._begin),
            ("_next_index", self._request),
            ("__next__", self._next),
        ]:
            self.runtime.patch(_LOADERS, f"_BaseDataLoaderIter.{method}", hook, FEATURE)

    def _begin(
        self, call: Callable[..., Any], /, iterator: Any, loader: Any, *args: Any, **kwargs: Any
    ) -> None:
        call(iterator, loader, *args, **kwargs)
        if self.runtime.in_script:
            self._draws[iterator] = Draws(loader)

    def _request(self, call: Callable[..., Any], /, iterator: Any) -> Any:
        index = call(iterator)
        if draws := self._draws.get(iterator):
            draws.request(index)
        return index

    def _next(self, call: Callable[..., Any], /, iterator: Any) -> Any:
        draws = self._draws.get(iterator)
        if draws is None:
            return call(iterator)
        try:
            batch = call(iterator)
        except StopIteration:
            self._announce(draws.release())
            raise
        except Exception:
            draws.take()  # the script may skip a batch that could not be loaded
            raise
        self._hand_over(draws, draws.take(), next(outwards(sys._getframe(1)), None))
        return batch

    def _hand_over(self, draws: Draws, rows: Rows, caller: FrameType | None) -> None:
        """accelerate reads one batch ahead, or else joins several and deals them out."""
        if not draws.in_order:
            rows = None
        if caller is None or not caller.f_code.co_filename.endswith(_ACCELERATE):
            self._announce([rows])
        elif caller.f_code.co_name == "__iter__":
            self._announce(draws.release())
            draws.hold(rows)
        else:
            self._announce([None])

    def _announce(self, batches: list[Rows]) -> None:
        if self.runtime.in_script:
            for rows in batches:
                self.runtime.notify("batch_drawn", rows)
