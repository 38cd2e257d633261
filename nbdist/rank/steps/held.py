"""The parameters of one optimizer, listed once, so that a step need not go through them all."""

from collections.abc import Iterator
from typing import Any

from nbdist.common.weight_names import plain_name
from nbdist.rank.core.runtime import Runtime
from nbdist.rank.introspect.tensors import shard_of, unobserved
from nbdist.rank.introspect.zero import parameters_of
from nbdist.rank.silent.tensor_refs import TensorRef


class Held:
    """It refers to no tensor strongly, nor to the optimizer."""

    def __init__(self, optimizer: Any) -> None:
        self.outline = outline_of(optimizer)
        parameters = parameters_of(optimizer)
        self.trainable = [TensorRef(p) for p in parameters if p.requires_grad]
        self.frozen = [TensorRef(p) for p in parameters if not p.requires_grad]
        self.elements = sum(shard_of(p).numel() for p in parameters if p.requires_grad)
        self.all = [*self.trainable, *self.frozen]

    def is_outdated(self, optimizer: Any) -> bool:
        return self.outline != outline_of(optimizer) or bool(self.all and self.all[0]() is None)


def outline_of(optimizer: Any) -> tuple[int, int]:
    groups = getattr(optimizer, "param_groups", None)
    if not groups:
        return 0, 0
    return len(groups), len(groups[-1]["params"])


def in_turn(items: list[Any], turn: int, count: int) -> list[Any]:
    """`count` of them, others at each turn."""
    if len(items) <= count:
        return items
    return [items[(turn * count + offset) % len(items)] for offset in range(count)]


def learning_rate(optimizer: Any) -> float | None:
    """That of the first group whose rate is not 0. One on a GPU is unknown, to spare a sync."""
    rate = None
    for group in getattr(optimizer, "param_groups", ()):
        rate = group.get("lr")
        if not isinstance(rate, int | float) and not getattr(rate, "is_cpu", False):
            return None
        if rate:
            break
    if rate is None:
        return None
    if isinstance(rate, int | float):
        return float(rate)
    with unobserved():
        return float(rate)


def models_of(runtime: Runtime) -> Iterator[Any]:
    yield from runtime.wrappers
    if runtime.stages.objects.model is not None:
        yield runtime.stages.objects.model


def parameter_names(runtime: Runtime) -> dict[int, str]:
    """By the parameter's id."""
    named = (pair for model in models_of(runtime) for pair in model.named_parameters())
    return {id(parameter): plain_name(name) for name, parameter in named}
