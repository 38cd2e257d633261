"""Puts weights, gradients, optimizers and random state back as they were before a trial."""

import gc
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._python_dispatch import _disable_current_modes

from nbdist.machine.host import host_memory
from nbdist.rank.introspect.cuda import cuda_is_started, cuda_random_state, set_cuda_random_state
from nbdist.rank.introspect.tensors import shard_of

Undo = Callable[[], object]

SPARE_HOST_MEMORY = 0.25  # the share of it that all ranks' copies of frozen weights may take


_KINDS = (torch.nn.Module, torch.optim.Optimizer, LRScheduler, torch.amp.GradScaler)


class Training:
    """All that holds training state in this process, whether or not a cell can name it."""

    def __init__(self) -> None:
        self.parts: list[Any] = [i for i in gc.get_objects() if issubclass(type(i), _KINDS)]
        self.modules = self.of(torch.nn.Module)
        self.optimizers = self.of(torch.optim.Optimizer)

    @property
    def weights(self) -> set[Any]:
        """As they are now: FSDP swaps a module's weights whenever it gathers or shards them."""
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        optimized = {weight for group in groups for weight in group["params"]}
        return optimized | {w for module in self.modules for w in module.parameters(recurse=False)}

    def of(self, kind: type) -> list[Any]:
        return [part for part in self.parts if isinstance(part, kind)]


@contextmanager
def preserved(training: Training, world_size: int) -> Iterator[None]:
    """Inside, gradients start empty, as they do in a training step."""
    weights = training.weights
    with ExitStack() as undo:  # last in, first out: what the trial added is freed first
        for weight in weights:
            undo.callback(_take_gradient(weight))
        undo.callback(_clear_gradients, weights)
        for weight in _worth_copying(weights, world_size):
            undo.callback(_keep_values(weight))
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


def _worth_copying(weights: set[Any], world_size: int) -> set[Any]:
    """Frozen weights change only on purpose, as in an EMA, and can be too many to copy."""
    frozen = {weight for weight in weights if not weight.requires_grad}
    needed = world_size * sum(local(weight).nbytes for weight in frozen)
    roomy = needed < SPARE_HOST_MEMORY * host_memory().free
    return weights if roomy else weights - frozen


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


def local(tensor: Any) -> Any:
    """This rank's own values, apart from autograd."""
    return shard_of(tensor).data


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    copy: torch.Tensor = _unwatched(lambda: tensor.detach().to("cpu", copy=True))
    return copy


def _unwatched(action: Callable[[], Any]) -> Any:
    """On the CPU, our copies must not count against the rank's limit."""
    with _disable_current_modes():
        return action()
