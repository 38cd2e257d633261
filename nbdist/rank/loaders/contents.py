"""Fingerprints of data on the host. `__getitem__` is never called: it may draw random numbers."""

import ctypes
import os
import sys
import zlib
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from nbdist.protocol.loaders import Dataset
from nbdist.rank.introspect.tensors import plain
from nbdist.rank.loaders.samplers import attributes

PROBES = 6  # elements of each list or tensor
MOST_FIELDS = 32
MOST_BYTES = 16384  # of one row of one tensor
DEPTH = 4
MOST_SORTED = 20_000  # rows


def selections(dataset: Any) -> tuple[list[Any], Any]:
    """The indices of each Subset around a dataset, the outermost first, and that dataset."""
    indices = []
    while type(dataset) is sys.modules["torch"].utils.data.Subset:
        if getattr(dataset.indices, "is_cuda", False):
            break
        indices.append(dataset.indices)
        dataset = dataset.dataset
    return indices, dataset


def describe_dataset(dataset: Any) -> Dataset | None:
    indices, whole = selections(dataset)
    try:
        length, size = len(dataset), len(whole)
    except (TypeError, NotImplementedError):
        return None
    selection = None
    if indices:
        selection = _checksum(list(_probe(indices, set())))
    lengths: set[int] = set()
    contents = _checksum(list(_probe(whole, lengths)))
    readable = size in lengths or "_fingerprint" in attributes(whole)  # of Hugging Face's datasets
    return Dataset(length, size, selection, contents, readable, _order(whole, size))


def _order(dataset: Any, size: int) -> tuple[int, int] | None:
    """From the first list or array whose elements tell the rows apart, such as of file names."""
    if size > MOST_SORTED:
        return None
    fields = [dataset, *attributes(dataset).values()][:MOST_FIELDS]
    fields += [part for field in fields if type(field) is tuple for part in field[:MOST_FIELDS]]
    for field in fields:
        keys = _keys(field, size)
        if 2 * len(set(keys)) > size:
            return _checksum([sorted(keys)]), _checksum([keys])
    return None


def _keys(field: Any, size: int) -> list[str]:
    if (array := _as_array(field)) is not None and len(array) == size:
        field = array[(slice(None), *(length // 2 for length in array.shape[1:]))].tolist()
    if type(field) is not list or len(field) != size:
        return []
    firsts = (row[0] if type(row) is tuple and row else row for row in field)
    return [str(key)[:256] for key in firsts if isinstance(key, str | int | float | os.PathLike)]


def _probe(value: Any, lengths: set[int], depth: int = 0) -> Iterator[object]:
    """A few of the plain values in it. Adds the length of each sequence that could be read."""
    parts: Any = ()
    if isinstance(value, str | bytes | int | float | os.PathLike):
        yield value
    elif depth > DEPTH:
        return
    elif (array := _as_array(value)) is not None:
        lengths.add(len(array))
        yield from (_row_bytes(array, index) for index in _spread(len(array)))
    elif type(value) in (list, tuple, range):
        lengths.add(len(value))
        parts = [value[index] for index in _spread(len(value))]
    elif type(value) is dict:
        parts = list(islice(value.values(), PROBES))
    elif depth == 0 or isinstance(value, sys.modules["torch"].utils.data.Dataset):
        parts = list(attributes(value).values())[:MOST_FIELDS]
    for part in parts:
        yield from _probe(part, lengths, depth + 1)


def _spread(length: int) -> range:
    return range(0, length, max(1, length // PROBES))


def row_fingerprints(batch: Any, batch_size: int | None) -> list[int]:
    """One for the whole batch if its rows cannot be told apart, and none if it cannot be read."""
    columns = list(islice(_columns(batch), MOST_FIELDS))
    by_row = [column for column in columns if len(column) == batch_size]
    if batch_size and by_row:
        return [_checksum([_row_bytes(c, row) for c in by_row]) for row in range(batch_size)]
    if not columns:
        return []
    return [_checksum([_row_bytes(c, row) for c in columns for row in range(len(c))[:64]])]


def _columns(batch: Any, depth: int = 0) -> Iterator[Any]:
    if (array := _as_array(batch)) is not None:
        yield array
    elif isinstance(batch, str | int | float):
        yield [batch]
    elif isinstance(batch, Mapping) and depth < DEPTH:
        yield from _columns(list(batch.values()), depth + 1)
    elif isinstance(batch, list | tuple) and depth < DEPTH:
        if all(isinstance(item, str | int | float) for item in batch):
            yield batch
        else:
            for item in batch:
                yield from _columns(item, depth + 1)


def _as_array(value: Any) -> Any:
    """A tensor or a numpy array with rows that can be read at once, or None."""
    if isinstance(value, sys.modules["torch"].Tensor):
        tensor = plain(value) if value.device.type == "cpu" else None
        if tensor is None or tensor.ndim:
            return tensor
        return tensor[None]
    numeric = isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))
    if numeric and value.ndim and value.size and not value.dtype.hasobject:
        return value
    return None


def _row_bytes(column: Any, row: int) -> bytes:
    if isinstance(column, list | tuple):
        return repr(column[row]).encode(errors="replace")[:MOST_BYTES]
    if not hasattr(column, "data_ptr"):
        return bytes(column[row : row + 1].flat[: MOST_BYTES // 8].tobytes())
    if not column.is_contiguous():
        column, row = column[row : row + 1].contiguous(), 0
    width = column.nbytes // len(column)
    return ctypes.string_at(column.data_ptr() + row * width, min(width, MOST_BYTES))


def _checksum(values: list[Any]) -> int:
    total = 0
    for value in values:
        if not isinstance(value, bytes):
            value = str(value).encode(errors="replace")
        total = zlib.crc32(value, total)
    return total
