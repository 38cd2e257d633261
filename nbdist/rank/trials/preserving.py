"""Puts weights, gradients, optimizers and random state back as they were before a trial."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from nbdist.machine.host import host_memory
from nbdist.rank.introspect.cuda import cuda_is_started, cuda_random_state, set_cuda_random_state
from nbdist.rank.introspect.tensors import plain
from nbdist.rank.memory.training_state import Training, local

Undo = Callable[[], object]

SPARE_HOST_MEMORY = 0.25  # the share of it that all ranks' copies may take, beside the trained
SAMPLED = 4096  # elements of a tensor that is too large to copy


class Copies:
    """Of tensors that a cell may change or not, as far as the host has room for them."""

    def __init__(self, world_size: int) -> None:
        self.not_restored: dict[str, None] = {}
        self._room = SPARE_HOST_MEMORY * host_memory().free / world_size

    def report(self, what: str) -> None:
        self.not_restored[f"Not restored after a trial: {what}."] = None

    def keep_tensor(self, tensor: Any, name: str) -> Undo:
        if (values := _values(tensor)) is None:
            return lambda: None
        if not self._take(values.nbytes):
            return self._watch(lambda: _sample(tensor), name)
        copy, had_graph = _on_host(values), tensor.requires_grad
        had_gradient = _has_gradient(tensor)

        def undo() -> None:
            if tensor.requires_grad and not had_graph:  # as after `total += loss`
                tensor.detach_()
            if not had_gradient and _has_gradient(tensor):
                tensor.grad = None
            now = _values(tensor)
            if now is None or _same(copy, _on_host(now)):  # it may be read-only
                return
            if now.shape != copy.shape:
                self.report(f"{name} has changed its shape")
                return
            with torch.inference_mode(now.is_inference()):
                _unwatched(lambda: now.data.copy_(copy))

        return undo

    def keep_array(self, array: Any, name: str) -> Undo:
        if not array.flags.writeable or array.dtype.hasobject:
            return lambda: None
        if not self._take(array.nbytes):
            stride = array.size // SAMPLED + 1
            return self._watch(lambda: array.flat[::stride].tobytes(), name)
        copy = array.copy()

        def undo() -> None:
            if array.tobytes() != copy.tobytes():
                array[...] = copy

        return undo

    def _take(self, count: int) -> bool:
        if count > self._room:
            return False
        self._room -= count
        return True

    def _watch(self, sample: Callable[[], object], name: str) -> Undo:
        before = sample()

        def compare() -> None:
            if sample() != before:
                self.report(f"{name} changed, and the host has no room for a copy")

        return compare


def _has_gradient(tensor: Any) -> bool:
    return tensor.is_leaf and tensor.grad is not None


def _values(tensor: Any) -> Any:
    if torch.nn.parameter.is_lazy(tensor):
        return None
    return _unwatched(lambda: plain(tensor))


def _sample(tensor: Any) -> object:
    """Some elements, spread over all of it."""
    if (values := _values(tensor)) is None:
        return None
    flat, stride = values.numel(), values.numel() // SAMPLED + 1
    positions = _unwatched(lambda: torch.arange(0, flat, stride, device=values.device))
    index = _unwatched(lambda: torch.unravel_index(positions, values.shape))
    return _unwatched(lambda: repr(values[index].tolist()))


def _same(before: torch.Tensor, after: torch.Tensor) -> bool:
    """Bit for bit, since NaN equals nothing."""

    def raw(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.flatten().contiguous().view(torch.uint8)

    return bool(_unwatched(lambda: torch.equal(raw(before), raw(after))))


@contextmanager
def preserved(training: Training, copies: Copies) -> Iterator[None]:
    """Inside, gradients start empty, as they do in a training step."""
    weights = training.weights
    with ExitStack() as undo:  # last in, first out: what the trial added is freed first
        for weight in weights:
            undo.callback(_take_gradient(weight))
        undo.callback(_clear_gradients, weights)
        for weight in weights:
            if weight.requires_grad:
                undo.callback(_keep_values(weight))
            else:  # it changes only on purpose, as in an EMA
                undo.callback(copies.keep_tensor(weight, "a frozen weight"))
        for item in training.parts:
            for table in _tables_of(item):
                undo.callback(_keep_table(table))
        for module in training.modules:
            undo.callback(setattr, module, "training", module.training)
        undo.callback(_keep_random_state())
        yield


def _tables_of(item: Any) -> list[dict[Any, Any]]:
    if isinstance(item, torch.nn.Module):
        return [item._buffers]
    if isinstance(item, torch.optim.Optimizer):
        return [*item.param_groups, *item.state.values(), item.state]
    return [vars(item)]


def _keep_table(table: dict[Any, Any]) -> Undo:
    """The entries of a dict, and the values in those that are tensors."""
    entries = dict(table)
    tensors = [_keep_values(entry) for entry in entries.values() if torch.is_tensor(entry)]

    def undo() -> None:
        table.clear()
        table.update(entries)
        for restore in tensors:
            restore()

    return undo


def _keep_values(tensor: torch.Tensor) -> Undo:
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        return lambda: None
    copy = _on_host(local(tensor))
    return lambda: _unwatched(lambda: local(tensor).copy_(copy))


def _take_gradient(weight: Any) -> Undo:
    if weight.grad is None:
        return lambda: None
    device, copy = weight.grad.device, _on_host(weight.grad)
    weight.grad = None
    return lambda: setattr(weight, "grad", copy.to(device).detach())


def _clear_gradients(weights: set[Any]) -> None:
    for weight in weights:
        weight.grad = None


def _keep_random_state() -> Undo:
    pairs: list[tuple[Any, Any]] = [
        (random.setstate, random.getstate()),
        (torch.set_rng_state, _unwatched(torch.get_rng_state)),
    ]
    if cuda_is_started():
        pairs.append((set_cuda_random_state, cuda_random_state()))
    if numpy := sys.modules.get("numpy"):
        pairs.append((numpy.random.set_state, numpy.random.get_state()))
    variables = vars(sys.modules["__main__"]).values()  # the collector does not list generators
    generators = [value for value in variables if type(value) is torch.Generator]
    pairs += [(own.set_state, _unwatched(own.get_state)) for own in generators]
    return lambda: _unwatched(lambda: [put(state) for put, state in pairs])


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    copy: torch.Tensor = _unwatched(lambda: tensor.detach().to("cpu", copy=True))
    return copy


def _unwatched(action: Callable[[], Any]) -> Any:
    """On the CPU, our copies must not count against the rank's limit."""
    with _disable_current_modes():
        return action()
