"""Resets the state of DDP and FSDP2 after an error in the middle of a step."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from nbdist.rank.memory.training_state import Training


def obstacle(training: Training) -> str | None:
    """What could not be put back as it is."""
    for module in training.modules:
        if isinstance(module, FullyShardedDataParallel):
            return "FSDP1"
        if type(module).__name__ == "DeepSpeedEngine":
            return "DeepSpeed"
        if isinstance(module, FSDPModule) and not hasattr(module, "reset_iter_state"):
            return "FSDP2 in this version of torch"
        if isinstance(module, FSDPModule) and any(map(_has_gradient, _fsdp_weights(module))):
            return "FSDP2 with gradients that it has yet to reduce"
    return None


def reset(training: Training) -> None:
    """Every rank must do this, or none."""
    for wrapper in training.of(DistributedDataParallel):
        wrapper._update_process_group(wrapper.process_group)
        wrapper.require_forward_param_sync = True  # a forward sets it, and not all may have ended
    # Newer versions of `reset_iter_state` also drop gradients that have been reduced already.
    shards = [
        w.sharded_param for wrapper in training.of(FSDPModule) for w in _fsdp_weights(wrapper)
    ]
    gradients = [shard.grad for shard in shards]
    for wrapper in training.of(FSDPModule):
        if wrapper._get_fsdp_state()._is_root:
            wrapper.reset_iter_state()
        for weight in filter(_has_gradient, _fsdp_weights(wrapper)):
            weight.unsharded_accumulated_grad = weight._unsharded_param.grad = None
    for shard, gradient in zip(shards, gradients, strict=True):
        shard.grad = gradient


@contextmanager
def same_buckets(training: Training) -> Iterator[None]:
    """Keep DDP from making new buckets, as it would after `reset`.

    NCCL holds the old ones until its watchdog has seen their last call end, so by chance a trial
    would have room for a copy of the gradients less.
    """
    with ExitStack() as undo:
        for wrapper in training.of(DistributedDataParallel):
            undo.callback(setattr, wrapper, "reducer", wrapper.reducer)
            wrapper.reducer = _ReducerWithoutRebuild(wrapper.reducer)
        yield


class _ReducerWithoutRebuild:
    def __init__(self, reducer: Any) -> None:
        self._reducer = reducer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reducer, name)

    def _rebuild_buckets(self) -> bool:
        return False


def _fsdp_weights(module: Any) -> list[Any]:
    groups = module._get_fsdp_state()._fsdp_param_groups
    return [weight for group in groups for weight in group.fsdp_params]


def _has_gradient(weight: Any) -> bool:
    gathered = getattr(weight, "_unsharded_param", None)
    pending = getattr(weight, "unsharded_accumulated_grad", None), getattr(gathered, "grad", None)
    return any(gradient is not None for gradient in pending)
