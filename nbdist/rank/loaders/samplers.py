"""What the objects that choose a loader's rows say of themselves. None of them is called."""

import re
import sys
from collections.abc import Iterator
from typing import Any

from nbdist.protocol.loaders import ACCELERATE, Sampler
from nbdist.protocol.records import Frame
from nbdist.protocol.user_code import is_users

MOST_NESTED = 12

_SHARDS = re.compile(r"_?(num_replicas|num_processes|num_ranks|world|(dp_)?world_size|dp_size)")
_INNER = re.compile(r"sampler$|ex_iterable$")
_REPEATS = re.compile(r"repeat|repetition|replacement|weights|^_num_samples$")
_SHUFFLING_CLASS = re.compile(r"Random|Shuffled")
_SHUFFLING_CALLS = {"randperm", "shuffle", "permutation"}


def is_streamed(dataset: Any) -> bool:
    return isinstance(dataset, sys.modules["torch"].utils.data.IterableDataset)


def links_of(loader: Any) -> list[Any]:
    """Its samplers and Subset, or its iterable datasets, each wrapped in the one before."""
    if is_streamed(loader.dataset):
        outermost = loader.dataset
    elif loader.batch_sampler is not None:
        outermost = loader.batch_sampler
    else:
        outermost = loader.sampler
    is_subset = type(loader.dataset) is sys.modules["torch"].utils.data.Subset
    return [*_nested(outermost), *([loader.dataset] if is_subset else [])]


def attributes(value: Any) -> dict[str, Any]:
    """Without properties, which would run the user's code."""
    return dict(getattr(value, "__dict__", {}))


def _nested(link: Any) -> Iterator[Any]:
    for _ in range(MOST_NESTED):
        yield link
        inner = (value for name, value in attributes(link).items() if _is_link(name, value))
        if (link := next(inner, None)) is None:
            return


def _is_link(name: str, value: Any) -> bool:
    if is_streamed(value) or isinstance(value, sys.modules["torch"].utils.data.Sampler):
        return True
    named = _INNER.search(name) or "Sampler" in type(value).__name__
    return bool(named) and value is not None


def describe_sampler(link: Any, where: Frame | None) -> Sampler:
    kind, settings = type(link), attributes(link)
    split = attributes(settings.get("_distributed"))  # of Hugging Face's iterable datasets
    settings |= split
    code = getattr(getattr(kind, "__iter__", None), "__code__", None)
    library = code is None or not is_users(code.co_filename)
    numbers = {name: value for name, value in settings.items() if type(value) is int}
    shards = next((value for name, value in numbers.items() if _SHARDS.fullmatch(name)), None)
    switches = [value for name, value in settings.items() if "shuffle" in name]
    if any(isinstance(switch, bool) for switch in switches):
        shuffles = any(switch is True for switch in switches)
    elif library:
        shuffles = bool(_SHUFFLING_CLASS.search(kind.__name__))
    else:
        shuffles = not _SHUFFLING_CALLS.isdisjoint(getattr(code, "co_names", ()))
    epoch = None
    if hasattr(kind, "set_epoch"):
        epoch = numbers.get("epoch", 0)
    name = "split_dataset_by_node" if split else kind.__name__
    if shards and kind.__module__.startswith("accelerate."):
        name = ACCELERATE
    repeats = any(_REPEATS.search(key) and _is_on(value) for key, value in settings.items())
    seed = numbers.get("seed")
    if seed is not None:
        seed %= 2**63
    return Sampler(name, shards, library, shuffles, repeats, seed, epoch, where)


def _is_on(setting: Any) -> bool:
    if type(setting) is int:
        return setting > 1
    return setting is not None and setting is not False
