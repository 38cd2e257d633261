"""A DataLoader that yields the same batches again: in each epoch, or at each step."""

import re
from itertools import pairwise

from nbdist.common.wording import at
from nbdist.diagnose.live.silent.epochs import Drawn, Fault, first_of
from nbdist.protocol.loaders import EPOCHS_PER_LOADER, Epoch, Sampler
from nbdist.state import RunState

TELLING_ORDER = 10  # rows; two shuffles of fewer may agree by chance

_CYCLE = re.compile(r"\bcycle\(")
_RESTART = re.compile(r"\bnext\(\s*iter\(")


def repeated_order(state: RunState, epochs: list[Drawn]) -> Fault | None:
    """`epochs` are those of one loader, oldest first."""
    return _restarted(epochs) or _same_order(epochs) or _cycled(state, epochs)


def _restarted(epochs: list[Drawn]) -> Fault | None:
    """A fixed batch for previews is taken in the same way, but not before every step."""
    first, last = first_of(epochs[0]), first_of(epochs[-1])
    if len(epochs) < EPOCHS_PER_LOADER or last.step - first.step >= len(epochs) or last.complete:
        return None
    if last.loop is None or not _RESTART.search(last.loop.code):
        return None
    if not all(_repeats(*pair) for pair in pairwise(epochs)):
        return None
    return Fault(
        f"Every step trains on the same batch: `next(iter(...))`{at(last.loop)} starts the "
        "DataLoader over each time.",
        "Make the iterator once, before the loop, and call only next() on it in the loop.",
        last.loop,
    )


def _same_order(epochs: list[Drawn]) -> Fault | None:
    """Two short passes may be a trial step and then the real start."""
    repeats = [later for earlier, later in pairwise(epochs) if _repeats(earlier, later)]
    if not repeats:
        return None
    later = first_of(repeats[0])
    shuffler = _shuffler(later)
    if shuffler is None or not (len(repeats) > 1 or _as_long(epochs, later)):
        return None
    summary = (
        f"Epoch {later.number} has the same batches in the same order as epoch "
        f"{later.number - 1}, although the {shuffler.name}{at(shuffler.where)} shuffles."
    )
    return Fault(summary, _reshuffle(epochs, later, shuffler), later.loop)


def _repeats(earlier: Drawn, later: Drawn) -> bool:
    def run(epoch: Epoch) -> tuple[object, ...]:
        return epoch.head, epoch.loop, epoch.optimizers, epoch.loader.dataset

    return earlier.keys() == later.keys() and all(run(earlier[r]) == run(later[r]) for r in later)


def _as_long(epochs: list[Drawn], later: Epoch) -> bool:
    earlier = next(e for e in map(first_of, epochs) if e.number == later.number - 1)
    return earlier.complete or earlier.batches == later.batches > 1


def _shuffler(epoch: Epoch) -> Sampler | None:
    if len(epoch.head) < TELLING_ORDER or list(epoch.head) == sorted(epoch.head):
        return None
    return next((sampler for sampler in epoch.loader.samplers if sampler.shuffles), None)


def _reshuffle(epochs: list[Drawn], later: Epoch, shuffler: Sampler) -> str:
    loader = later.loader
    owner = "dataset" if loader.dataset is None else "sampler"
    told = {tuple(s.epoch for s in first_of(drawn).loader.samplers) for drawn in epochs}
    if owner == "dataset" and loader.persistent_workers:
        return (
            "Pass `persistent_workers=False`, and call dataset.set_epoch(epoch) before each epoch: "
            "persistent workers keep their first copy of the dataset."
        )
    if len(told) == 1 and any(sampler.epoch is not None for sampler in loader.samplers):
        return f"Call {owner}.set_epoch(epoch) before each epoch's loop{at(later.loop)}."
    return (
        f"Seed the shuffle of the {shuffler.name} with `seed + epoch`, as set_epoch does, and do "
        "not set the same seed again before each epoch."
    )


def _cycled(state: RunState, epochs: list[Drawn]) -> Fault | None:
    first = first_of(epochs[0])
    cycles = first.loop is not None and _CYCLE.search(first.loop.code)
    if len(epochs) > 1 or not cycles or not first.complete or _shuffler(first) is None:
        return None
    if state.ranks[min(epochs[0])].step <= first.step + 1:
        return None
    return Fault(
        f"`cycle`{at(first.loop)} replays the batches of the first epoch, so the data is never "
        "shuffled again.",
        "In place of itertools.cycle, loop over the DataLoader anew in each epoch, after "
        "sampler.set_epoch(epoch).",
        first.loop,
    )
