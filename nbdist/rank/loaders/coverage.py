"""Reports the first epochs of each loader that the script trains on."""

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from itertools import product
from typing import Any

from msgspec.structs import replace

from nbdist.protocol.loaders import ACCELERATE, EPOCHS_PER_LOADER, Loader, Sampler
from nbdist.protocol.records import Frame
from nbdist.protocol.user_code import is_users
from nbdist.rank.core.runtime import Runtime
from nbdist.rank.introspect.frames import describe, user_frames, users_line
from nbdist.rank.introspect.tensors import unobserved
from nbdist.rank.loaders.contents import describe_dataset
from nbdist.rank.loaders.draws import Rows
from nbdist.rank.loaders.epochs import EpochTally
from nbdist.rank.loaders.rank_slices import rank_slice
from nbdist.rank.loaders.samplers import describe_sampler, is_streamed, links_of

FEATURE = "Checking that the data is covered"

MOST_EPOCHS = 16  # of all loaders together
MOST_OPEN = 32
MOST_PASSES = 8  # over one loader, so that a frequent evaluation is let go
REPORTED_AT = (16, 256, 4096, 65536)  # backwards into an epoch, since one may last for days


class Coverage:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._made_at: weakref.WeakKeyDictionary[Any, list[Frame]] = weakref.WeakKeyDictionary()
        self._lengths: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._passes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._open: dict[EpochTally, weakref.ref[Any]] = {}  # each with its iterator
        self._latest: EpochTally | None = None  # the source of the batch in the script's hands
        self._epochs: Counter[Frame | None] = Counter()
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._optimizer_count = 0
        loaders, samplers = "torch.utils.data.dataloader", "torch.utils.data.distributed"
        runtime.patch(loaders, "DataLoader.__init__", self._make, FEATURE)
        runtime.patch(loaders, "DataLoader.__len__", self._measure, FEATURE)
        runtime.patch(samplers, "DistributedSampler.__init__", self._make, FEATURE)
        runtime.patch("torch.utils.data.dataset", "Subset.__init__", self._make, FEATURE)

    def _make(self, call: Callable[..., Any], /, made: Any, *args: Any, **kwargs: Any) -> None:
        call(made, *args, **kwargs)
        if self._runtime.in_script and isinstance(made, Hashable):
            self._made_at[made] = list(filter(None, map(describe, user_frames(sys._getframe(1)))))

    def _measure(self, call: Callable[..., Any], /, loader: Any) -> Any:
        """We do not ask by ourselves, since a sampler may shuffle to find its length."""
        length = call(loader)
        if self._callers_of(loader):
            self._lengths[loader] = length
        return length

    def _callers_of(self, made: Any) -> list[Frame]:
        if isinstance(made, Hashable) and made in self._made_at:
            return self._made_at[made]
        return []

    def line_of(self, made: Any) -> Frame | None:
        return next(iter(self._callers_of(made)), None)

    def begin(self, iterator: Any, loader: Any) -> EpochTally | None:
        """None once enough has been seen."""
        for tally, source in list(self._open.items()):
            if source() is None or source() is iterator:
                self.end(tally)
        if self._seen_enough(self.line_of(loader)) or len(self._open) >= MOST_OPEN:
            return None
        if self._callers_of(loader):
            self._passes[loader] = self._passes.get(loader, 0) + 1
            if self._passes[loader] > MOST_PASSES:
                return None
        loop = users_line()
        tally = EpochTally(loader, self._describe(loader), loop)
        if self._callers_of(loader):
            tally.length = self._lengths.get(loader)
        self._open[tally] = weakref.ref(iterator)
        return tally

    def _seen_enough(self, line: Frame | None) -> bool:
        return self._epochs[line] >= EPOCHS_PER_LOADER or self._epochs.total() >= MOST_EPOCHS

    def _describe(self, loader: Any) -> Loader:
        dataset, places = None, list(_own_methods([*links_of(loader), loader.dataset]))
        if not is_streamed(loader.dataset):  # of a stream, nothing shows what other lines have done
            places += [(frame.file, frame.line) for frame in self._callers_of(loader)]
            with unobserved():
                dataset = describe_dataset(loader.dataset)
        return Loader(
            self.line_of(loader),
            tuple(describe_sampler(link, self.line_of(link)) for link in links_of(loader)),
            dataset,
            rank_slice(tuple(places)),
            loader.persistent_workers,
        )

    def drew(self, tally: EpochTally | None, rows: Rows, batch: Any, *, streamed: bool) -> None:
        self._latest = tally
        if tally is None:
            return
        if streamed:
            tally.add_streamed(batch)
        else:
            tally.add_rows(rows)

    def read_by_accelerate(self, tally: EpochTally, dealt_out: bool) -> None:
        """It may read for all ranks on one, or shard a stream and leave no wrapper around it."""
        loader = tally.loader
        if any(sampler.name == ACCELERATE for sampler in loader.samplers):
            return
        if dealt_out:
            own = Sampler(ACCELERATE, library=True)
        elif loader.dataset is None:
            own = Sampler(ACCELERATE, self._runtime.plan.world_size, library=True)
        else:
            return
        tally.loader = replace(loader, samplers=(own, *loader.samplers))

    def backward_began(self) -> None:
        if (tally := self._latest) is not None:
            tally.backwards += 1
            if tally.backwards in REPORTED_AT:
                self._report(tally)

    def stepped(self, optimizer: Any) -> None:
        if (tally := self._latest) is not None:
            if optimizer not in self._optimizers:
                self._optimizers.add(optimizer)
                self._optimizer_count += 1
            tally.steps += 1
            tally.optimizers = self._optimizer_count

    def end(self, tally: EpochTally) -> None:
        if self._open.pop(tally, None):
            self._report(tally)
        if self._latest is tally:
            self._latest = None

    def end_all(self) -> None:
        for tally in list(self._open):
            self.end(tally)

    def _report(self, tally: EpochTally) -> None:
        step, line = self._runtime.stages.step, tally.loader.where
        if not tally.number:
            evaluates = 3 * tally.backwards < tally.batches or (step and not tally.steps)
            if evaluates or not tally.backwards or self._seen_enough(line):
                return
            self._epochs[line] += 1
            tally.number = self._epochs[line]
        self._runtime.emit(tally.note(step))


def _own_methods(objects: list[Any]) -> Iterator[tuple[str, int]]:
    """Where the user's classes among them choose their rows."""
    for kind, name in product(map(type, objects), ("__init__", "__iter__")):
        code = getattr(getattr(kind, name, None), "__code__", None)
        if code is not None and is_users(code.co_filename):
            yield code.co_filename, code.co_firstlineno
