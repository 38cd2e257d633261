"""A rank's part in `%dist_compare`. It issues no collective, so peers may be blocked or dead.

Ranks first describe the value by digests. Where tensors differ, one rank leaves its elements in
the run's private folder, a few pieces at a time, and the others measure their own against them.
"""

import argparse
import contextlib
import ctypes
import dataclasses
import hashlib
import inspect
import math
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from nbdist.protocol.compare import Leaf, ValueDigest
from nbdist.rank.core.hooks import question
from nbdist.rank.core.observer import Observer
from nbdist.rank.introspect import zero
from nbdist.rank.introspect.tensors import (
    has_data,
    is_sharded,
    is_tensor,
    local,
    short_dtype,
    unobserved,
)

CHUNK = 1 << 20  # elements on the host at a time
MAX_DEPTH = 12
MAX_TEXT = 160
SHOWN_ELEMENTS = 6

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


class Comparing(Observer):
    def install(self) -> None:
        self._parts: dict[str, Any] = {}
        self._leaves: list[Leaf] = []

    @question
    def portray(self, code: str) -> ValueDigest:
        with self.runtime.cells.as_cell() as namespace:
            value = self.runtime.cells.execute(code, namespace)
            self._parts = dict(_flatten(value))
            with _unobserved():
                self._leaves = leaves = [_leaf(*part) for part in self._parts.items()]
        tensors = [part for part in self._parts.values() if is_tensor(part)]
        return ValueDigest(
            _digest(repr(sorted((leaf.path, leaf.digest) for leaf in leaves))),
            leaves[0].text if "" in self._parts else _summary(value, len(leaves), tensors),
            tuple(sorted({str(tensor.device) for tensor in tensors})),
            sum(leaf.nans for leaf in leaves),
            sum(leaf.infs for leaf in leaves),
            any(leaf.sharded for leaf in leaves),
            tuple(leaf.path for leaf in leaves if leaf.unread or self._is_placeholder(leaf)),
        )

    def _is_placeholder(self, leaf: Leaf) -> bool:
        """ZeRO-3 leaves these in `state_dict()` and `.data`, with no mark of their own."""
        engines = filter(zero.is_engine, self.runtime.wrappers)
        empty = leaf.shape == (0,) and not leaf.sharded
        return empty and any(engine.zero_optimization_stage() == 3 for engine in engines)

    @question
    def portrayed_leaves(self) -> list[Leaf]:
        return self._leaves

    @question
    def lend_pieces(self, pieces: list[Any]) -> str:
        with _unobserved():
            lent = [self._read(*piece) for piece in pieces]
            sys.modules["torch"].serialization.save(lent, self._loan)
        return str(self._loan)

    @question
    def measure_pieces(self, pieces: list[Any], file: str) -> list[float] | None:
        """The largest difference in each piece that is not None.

        Returns None if the lender is on another machine.
        """
        if not Path(file).exists():
            return None
        with _unobserved():
            lent = sys.modules["torch"].serialization.load(file, weights_only=True)
            pairs = zip(pieces, lent, strict=True)
            return [_largest_difference(self._read(*own), theirs) for own, theirs in pairs if own]

    @question
    def forget_portrait(self) -> None:
        self._parts, self._leaves = {}, []
        self._loan.unlink(missing_ok=True)

    @property
    def _loan(self) -> Path:
        return Path(self.runtime.assignment.folder, f"compare-{self.runtime.plan.rank}.pt")

    def _read(self, path: str, start: int, stop: int) -> Any:
        return _on_host(_elements(self._parts[path])[start:stop])


def _unobserved() -> contextlib.AbstractContextManager[None]:
    if "torch" in sys.modules:
        return unobserved()
    return contextlib.nullcontext()


def _flatten(value: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    children = None
    if depth < MAX_DEPTH:
        children = _children(value)
    if not children:
        yield path, _as_tensor(value)
        return
    for key, child in children.items():
        if isinstance(key, str) and key:
            name = key
        else:
            name = repr(key)
        if path:
            child_path = f"{path}.{name}"
        else:
            child_path = name
        yield from _flatten(child, child_path, depth + 1)


def _children(value: Any) -> Mapping[Any, Any] | None:
    torch = sys.modules.get("torch")
    # Not `state_dict()`: under FSDP and ZeRO that is a collective.
    if torch and isinstance(value, torch.nn.Module):
        return dict([*value.named_parameters(), *value.named_buffers()])
    if zero.is_deepspeed_optimizer(value) or (torch and isinstance(value, torch.optim.Optimizer)):
        return _optimizer_parts(value)
    if isinstance(value, Mapping):
        return value
    if isinstance(value, argparse.Namespace | SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, list | tuple) and not all(map(_is_plain, value)):
        return dict(enumerate(value))
    return None


def _optimizer_parts(optimizer: Any) -> dict[str, Any]:
    if zero.is_deepspeed_optimizer(inner := getattr(optimizer, "optimizer", None)):
        optimizer = inner  # accelerate wraps it
    groups = [{k: v for k, v in g.items() if k != "params"} for g in optimizer.param_groups]
    if not zero.is_deepspeed_optimizer(optimizer):
        held = [*zero.parameters_of(optimizer), *optimizer.state]  # ZeRO-3 empties the groups
        state = [optimizer.state.get(parameter, {}) for parameter in dict.fromkeys(held)]
        return {"param_groups": groups, "state": state}
    masters = zero.master_weights(optimizer)
    state = [optimizer.optimizer.state.get(master, {}) for master in masters]
    if zero.partitions_state(optimizer):
        masters = list(map(_as_shard, masters))
        state = [{key: _as_shard(value) for key, value in entry.items()} for entry in state]
    return {"param_groups": groups, "state": state, "master_weights": masters}


def _as_shard(value: Any) -> Any:
    """An alias that is marked as this rank's part. A scalar, such as the step, is whole."""
    if not is_tensor(value) or not value.ndim:
        return value
    alias = value.detach()
    alias.ds_numel = value.numel()
    return alias


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, int | float | str | bytes)


def _as_tensor(value: Any) -> Any:
    """The `repr` of a large array leaves most of it out."""
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    if not (numpy and isinstance(value, numpy.ndarray | numpy.generic)):
        return value
    numeric = torch and value.ndim and value.dtype.kind in "biufc"
    if torch and numeric:
        return torch.from_numpy(value.copy())
    return value.tolist()


def _leaf(path: str, value: Any) -> Leaf:
    if is_tensor(value):
        return _tensor_leaf(path, value)
    if isinstance(value, set | frozenset) and value:
        text = f"{{{', '.join(sorted(map(repr, value)))}}}"
    else:
        text = _ADDRESS.sub("", repr(value))
    shown = " ".join(text[:MAX_TEXT].splitlines())
    if len(text) > MAX_TEXT:
        shown += "…"
    if isinstance(value, bool) or not isinstance(value, int | float) or abs(value) >= 2**63:
        return Leaf(
            path,
            _digest(text),
            shown,
            infs=int(text in ("inf", "-inf")),
            unread=_hides_contents(value, text),
        )
    return Leaf(path, _digest(text), shown, float(value), nans=int(math.isnan(value)))


def _hides_contents(value: Any, text: str) -> bool:
    """Whether values that differ may have this same `repr`."""
    if isinstance(value, list | tuple) and all(map(_is_plain, value)):
        return False
    if isinstance(value, set | frozenset):
        return any(_hides_contents(item, repr(item)) for item in value)
    if _is_plain(value) or value is Ellipsis or inspect.isroutine(value) or isinstance(value, type):
        return False
    return "..." in text or bool(_ADDRESS.search(repr(value)))


def _tensor_leaf(path: str, tensor: Any) -> Leaf:
    text = f"{list(tensor.shape)} {short_dtype(tensor)}"
    if hasattr(tensor, "placements"):
        text += f" {', '.join(map(repr, tensor.placements))}"
    if hasattr(tensor, "ds_shape"):
        text = f"{list(tensor.ds_shape)} {short_dtype(tensor)} partitioned"
    if not has_data(local(tensor)) or zero.is_on_disk(tensor):
        return Leaf(path, _digest(text), f"{text}, without data", unread=True)
    digest, nans, infs = hashlib.sha256(text.encode()), 0, 0
    elements = _elements(tensor)
    for chunk in map(_on_host, elements.split(CHUNK)):
        digest.update(ctypes.string_at(chunk.data_ptr(), chunk.nbytes))
        if chunk.is_floating_point() or chunk.is_complex():
            if chunk.element_size() == 1:
                numbers = chunk.float()
            else:
                numbers = chunk
            nans, infs = nans + int(numbers.isnan().sum()), infs + int(numbers.isinf().sum())
    if 0 < len(elements) <= SHOWN_ELEMENTS:
        shown = (f"{x:.6g}" if isinstance(x, float) else str(x) for x in elements.tolist())
        text += f" = {', '.join(shown)}"
    shape = tuple(local(tensor).shape)
    return Leaf(path, digest.hexdigest(), text, None, shape, nans, infs, is_sharded(tensor))


def _elements(tensor: Any) -> Any:
    part = local(tensor)
    if part.is_quantized:
        return part.dequantize().reshape(-1)
    return part.to_dense().reshape(-1)


def _on_host(elements: Any) -> Any:
    """A compact copy, so that saving it does not save the tensor that it is a view of."""
    compact = sys.modules["torch"].contiguous_format
    return elements.to("cpu", copy=True, memory_format=compact).resolve_conj()


def _largest_difference(ours: Any, theirs: Any) -> float:
    """NaNs are counted elsewhere, and left out here."""
    torch = sys.modules["torch"]
    if ours.is_complex() or theirs.is_complex():
        wide = torch.complex128
    else:
        wide = torch.float64
    gaps = (ours.to(wide) - theirs.to(wide)).abs()
    return float(gaps.nan_to_num(nan=0.0, posinf=math.inf).max())


def _summary(value: Any, parts: int, tensors: list[Any]) -> str:
    counts = []
    if parts > len(tensors):
        counts.append(f"{parts - len(tensors):,} values")
    if tensors:
        dtypes = "/".join(sorted({short_dtype(tensor) for tensor in tensors}))
        elements = sum(getattr(tensor, "ds_numel", tensor.numel()) for tensor in tensors)
        counts.append(f"{len(tensors):,} tensors with {elements:,} {dtypes} elements")
    return f"{type(value).__name__} of {' and '.join(counts)}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
