"""Measures the model and optimizer of a rank that has run out of memory."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from nbdist.protocol.memory import ModelFootprint
from nbdist.rank.memory.training_state import Training, local


def footprint_of(training: Training) -> ModelFootprint:
    modules, weights = training.modules, training.weights - _yet_to_be_tied(training)
    stacks = [m for m in modules if isinstance(m, torch.nn.ModuleList | torch.nn.Sequential)]
    longest = max(stacks, key=lambda stack: _bytes(stack.parameters()), default=())
    blocks = [count for block in longest if (count := _bytes(block.parameters()))]
    return ModelFootprint(
        weights=_bytes(weights),
        in_fp32=_bytes(weight for weight in weights if weight.dtype == torch.float32),
        trainable=_bytes(weight for weight in weights if weight.requires_grad),
        moments=max(map(_moments, training.optimizers), default=None),
        blocks=len(blocks),
        largest_unit=_bytes(weights) - sum(blocks) + max(blocks, default=0),
        replicated=any(isinstance(module, DistributedDataParallel) for module in modules),
        sharded=any(map(_is_split, weights)),
        checkpointed=any(vars(module).get("gradient_checkpointing") for module in modules),
    )


def _yet_to_be_tied(training: Training) -> set[Any]:
    """While transformers loads a model, its output head still has a weight of its own."""
    return {
        head.weight
        for model in training.modules
        if getattr(vars(model).get("config"), "tie_word_embeddings", False)
        and (head := model._modules.get("lm_head")) is not None
        and head.weight is not model.get_input_embeddings().weight
    }


def _is_split(weight: Any) -> bool:
    return type(weight).__name__ in ("DTensor", "FlatParameter") or hasattr(weight, "ds_numel")


def _bytes(tensors: Iterable[Any]) -> int:
    return sum(local(t).nbytes for t in tensors if not torch.nn.parameter.is_lazy(t))


def _moments(optimizer: torch.optim.Optimizer) -> int:
    if isinstance(optimizer, torch.optim.SGD):
        return int(bool(optimizer.defaults["momentum"]))
    return 2
