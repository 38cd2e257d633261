"""A log of every storage's life, replayed to find what is alive at the peak."""

import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any
from unittest import mock

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from nbdist.estimation.simulation.fakes import inferring_shapes, tensors_in


@dataclass
class Entry:
    part: str
    size: int = 0


class Ledger(TorchDispatchMode):
    """A new storage counts as an activation in forward and as a temporary otherwise."""

    def __init__(self) -> None:
        super().__init__()
        self.phase = "setup"
        self._entries: dict[int, Entry] = {}  # by the storage's id, while it lives
        self._changes: list[tuple[Entry, int, str]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back as operations on this rank's shard
        result = func(*args, **(kwargs or {}))
        for tensor in tensors_in(result):
            if tensor.device.type == "cpu" and not inferring_shapes():
                entry = self._entry(tensor.untyped_storage())
                if "allgather" in func.name():
                    entry.part = "gathered parameters"
        return result

    @contextmanager
    def recording(self) -> Iterator[None]:
        """FSDP frees and refills its gathered weights in place, which no dispatch mode sees."""
        resize = torch.UntypedStorage.resize_

        def resize_and_record(storage: torch.UntypedStorage, size: int) -> None:
            resize(storage, size)
            self._entry(storage).part = "gathered parameters"

        with self, mock.patch.object(torch.UntypedStorage, "resize_", resize_and_record):
            yield

    def label(self, part: str, tensors: Iterable[torch.Tensor]) -> None:
        """Name these tensors' part, until they are freed."""
        for tensor in tensors:
            self._entry(local(tensor).untyped_storage()).part = part

    def peak(self) -> tuple[Counter[str], str]:
        """The bytes of each part at the fullest moment after setup, and that moment's phase."""
        totals = list(accumulate(change for _, change, _ in self._changes))
        moments = [at for at, (_, _, phase) in enumerate(self._changes) if phase != "setup"]
        fullest = max(moments, key=totals.__getitem__)
        parts: Counter[str] = Counter()
        for entry, change, _ in self._changes[: fullest + 1]:
            parts[entry.part] += change
        return parts, self._changes[fullest][2]

    def _entry(self, storage: torch.UntypedStorage) -> Entry:
        key = id(storage)
        if key not in self._entries:
            part = "activations" if self.phase == "forward" else "temporaries"
            self._entries[key] = Entry(part)
            weakref.finalize(storage, lambda: self._resize(self._entries.pop(key), 0))
        self._resize(self._entries[key], storage.nbytes())
        return self._entries[key]

    def _resize(self, entry: Entry, size: int) -> None:
        if size != entry.size:
            self._changes.append((entry, size - entry.size, self.phase))
            entry.size = size


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a tensor."""
    if isinstance(tensor, DTensor):
        return tensor._local_tensor
    return tensor
