"""Finds the models, optimizers and schedulers of this process."""

import gc
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from nbdist.rank.introspect import zero
from nbdist.rank.introspect.tensors import shard_of

_KINDS = (torch.nn.Module, torch.optim.Optimizer, LRScheduler, torch.amp.GradScaler)


class Training:
    """All that holds training state in this process, whether or not a cell can name it."""

    def __init__(self) -> None:
        kinds = (*_KINDS, *zero.optimizer_classes())
        self.parts: list[Any] = [i for i in gc.get_objects() if issubclass(type(i), kinds)]
        self.modules = self.of(torch.nn.Module)
        self.optimizers = self.of(torch.optim.Optimizer)
        self.zero_optimizers = list(filter(zero.is_deepspeed_optimizer, self.parts))

    @property
    def weights(self) -> set[Any]:
        """As they are now: FSDP swaps a module's weights whenever it gathers or shards them."""
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        optimized = {weight for group in groups for weight in group["params"]}
        optimized -= {copy for o in self.zero_optimizers for copy in zero.master_weights(o)}
        return optimized | {w for module in self.modules for w in module.parameters(recurse=False)}

    def of(self, kind: type) -> list[Any]:
        return [part for part in self.parts if isinstance(part, kind)]


def local(tensor: Any) -> Any:
    """This rank's own values, apart from autograd."""
    return shard_of(tensor).data
