"""A frame's variables in a line each. No code of the user's runs for that, not even a `repr`."""

import argparse
import ctypes
import dataclasses
import hashlib
import itertools
import sys
from collections import UserDict
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

from nbdist.common.masking import MASK, is_secret
from nbdist.common.secrets import LONGEST_KNOWN
from nbdist.common.wording import counted
from nbdist.protocol.source import Variable
from nbdist.rank.introspect.tensors import is_sharded, is_tensor, plain, short_dtype, unobserved

MOST_VARIABLES = 200
MOST_ITEMS = 12  # that are shown of a container
MOST_COMPARED = 10_000  # items of a container, of plain values
CHUNK = 1 << 20  # elements of a tensor that are read at a time
MOST_ON_HOST = 16 * CHUNK  # of a larger tensor, the digest has only the start and the range


def describe_variables(names: Mapping[str, Any]) -> list[Variable]:
    shown = ((name, value) for name, value in list(names.items()) if _is_data(name, value))
    parts = (part for name, value in shown for part in _parts(name, value))
    return [_variable(*part) for part in itertools.islice(parts, MOST_VARIABLES)]


def _is_data(name: str, value: Any) -> bool:
    definitions = (type(sys), type, type(_is_data), type(len))
    is_typing = type(value).__module__ in ("typing", "__future__")
    return not (str(name).startswith("__") or issubclass(type(value), definitions) or is_typing)


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A batch or an output has a row for each of its tensors."""
    items = _items(value)
    if items is None or len(items) > MOST_ITEMS or not any(map(is_tensor, items.values())):
        yield name, value
        return
    for key, item in items.items():
        yield f"{name}[{_text(key)}]", item


def _items(value: Any) -> Mapping[Any, Any] | None:
    kind = type(value)
    if issubclass(kind, UserDict):
        return dict(value.data)
    if issubclass(kind, dict):
        return dict(itertools.islice(dict.items(value), MOST_COMPARED))
    if issubclass(kind, list | tuple):
        return dict(enumerate(itertools.islice(value, MOST_COMPARED)))
    return None


def _variable(name: str, value: Any) -> Variable:
    try:
        if is_tensor(value):
            return _tensor(name, value)
        if type(value) is str and is_secret(name, value):
            return Variable(name, MASK, _digest(value))
        return Variable(name, _text(value), _digest(_text(value, MOST_COMPARED)))
    except Exception as error:  # such as a sticky CUDA error, which leaves the others readable
        first_line = str(error).partition("\n")[0]
        return Variable(name, f"{type(value).__name__} that cannot be read: {first_line}", "")


def _text(value: Any, most: int = MOST_ITEMS, depth: int = 0) -> str:
    kind, torch = type(value), sys.modules.get("torch")
    if kind in (str, bytes):
        return repr(value[:LONGEST_KNOWN])  # the kernel cuts it short, after masking
    if value is None or kind in (bool, int, float, complex, range) or issubclass(kind, PurePath):
        return repr(value)
    if torch and kind in (torch.device, torch.dtype, torch.Size):
        return str(value)
    if is_tensor(value):
        return f"tensor{list(value.shape)}"
    if kind.__module__ == "numpy" and hasattr(value, "dtype"):
        return _array(value, most)
    if depth < 2 and (contents := _contents(value, most, depth + 1)) is not None:
        return contents
    if torch and issubclass(kind, torch.nn.Module):
        mode = "training" if value.training else "eval"
        return f"{kind.__name__} in {mode} mode"
    return f"<{kind.__name__}>"


def _contents(value: Any, most: int, depth: int) -> str | None:
    kind = type(value)
    if depth > 1:
        most = MOST_ITEMS

    def listed(texts: Iterator[str], count: int) -> str:
        rest = [f"… {count:,} in all"] if count > most else []
        return ", ".join([*itertools.islice(texts, most), *rest])

    if issubclass(kind, list | tuple):
        inner = listed((_text(item, most, depth) for item in value), len(value))
        return f"[{inner}]" if issubclass(kind, list) else f"({inner})"
    if kind in (set, frozenset):
        texts = sorted(_text(item, most, depth) for item in itertools.islice(value, MOST_COMPARED))
        return f"{{{listed(iter(texts), len(value))}}}"
    if (items := _items(value)) is not None:
        pairs = (f"{_text(k, most, 2)}: {_field(k, v, most, depth)}" for k, v in items.items())
        return f"{{{listed(pairs, len(value))}}}"
    if issubclass(kind, argparse.Namespace | SimpleNamespace) or dataclasses.is_dataclass(kind):
        fields = getattr(value, "__dict__", {})
        pairs = (f"{key}={_field(key, item, most, depth)}" for key, item in fields.items())
        return f"{kind.__name__}({listed(pairs, len(fields))})"
    return None


def _field(key: Any, value: Any, most: int, depth: int) -> str:
    if type(key) is str and type(value) is str and is_secret(key, value):
        return MASK
    return _text(value, most, depth)


def _array(array: Any, most: int) -> str:
    if array.ndim == 0 and array.dtype.kind != "O":
        return repr(array.item())
    text = f"array {list(array.shape)} {array.dtype}"
    if 0 < array.size <= MOST_ON_HOST and array.dtype.kind in "biuf":  # it may be a mapped file
        text += f", {array.min():.4g} to {array.max():.4g}"
        if most == MOST_COMPARED:
            text += hashlib.sha256(array.tobytes()).hexdigest()
    return text


def _tensor(name: str, tensor: Any) -> Variable:
    text = f"{list(getattr(tensor, 'ds_shape', tensor.shape))} {short_dtype(tensor)}"
    if is_sharded(tensor):
        text += ", this rank's shard"
    digest = hashlib.sha256()
    with unobserved():
        own = plain(tensor)
        if own is not None and not own.is_complex():
            text += f", {_range(own, digest)}"
    return Variable(name, text, _digest(text + digest.hexdigest()), str(tensor.device))


def _range(tensor: Any, digest: Any) -> str:
    """In pieces and on the host, so that it works with a full GPU too."""
    torch = sys.modules["torch"]
    lows, highs, nans, done = [], [], 0, 0
    for piece in _pieces(tensor):
        if done < MOST_ON_HOST or piece.element_size() == 1:
            piece = piece.to("cpu", copy=True, memory_format=torch.contiguous_format)
            digest.update(ctypes.string_at(piece.data_ptr(), piece.nbytes))
            piece = piece.double()
        done += piece.numel()
        if count := int(piece.isnan().sum()):
            nans, piece = nans + count, piece[~piece.isnan()]
        if piece.numel():
            lows.append(float(piece.min()))
            highs.append(float(piece.max()))
    form = "{:.5g}" if tensor.is_floating_point() else "{:.0f}"
    ends = [min(lows), max(highs)] if lows else []
    parts = [" to ".join(dict.fromkeys(map(form.format, ends)))]
    if nans:
        parts.append(counted(nans, "NaN"))
    return ", ".join(filter(None, parts))


def _pieces(tensor: Any) -> Iterator[Any]:
    """Views, since flattening one that is not contiguous would copy it."""
    if tensor.numel() <= CHUNK:
        yield tensor
    elif len(tensor) == 1:
        yield from _pieces(tensor[0])
    else:
        rows = max(1, CHUNK * len(tensor) // tensor.numel())
        for part in tensor.split(rows):
            yield from _pieces(part)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
