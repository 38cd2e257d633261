"""Where DeepSpeed keeps weights, gradients and optimizer state."""

import sys
from collections.abc import Iterable
from typing import Any

# What each of DeepSpeed's optimizers calls its lists of the model's own parameters.
_MODEL_GROUPS = ("bit16_groups", "fp16_groups", "bf16_groups")
_MASTER_WEIGHTS = (
    "single_partition_of_fp32_groups",
    "fp32_partitioned_groups_flat",
    "fp32_groups_flat_partition",
    "fp32_groups_flat",
    "fp32_groups",
)
_GRADIENTS = (
    "averaged_gradients",
    "all_grad_tensors",
    "grad_partitions_flat_buffer",
    "grad_partitions_flat_buffers",
    "fp32_groups_gradients_flat",
)


def optimizer_classes() -> tuple[type, ...]:
    """They wrap an optimizer of torch's, and give it flat copies in place of the parameters."""
    base = getattr(sys.modules.get("deepspeed.runtime.base_optimizer"), "DeepSpeedOptimizer", None)
    if base is None:
        return ()
    return (base,)


def is_deepspeed_optimizer(optimizer: Any) -> bool:
    return isinstance(optimizer, optimizer_classes())


def is_engine(module: Any) -> bool:
    engine = getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", ())
    return isinstance(module, engine)


def scales_loss(module: Any) -> bool:
    """Whether it is an engine that searches for a loss scale, and so skips steps by design."""
    if not is_engine(module):
        return False
    return bool(
        module.fp16_enabled() or getattr(module.optimizer, "torch_autocast_gradscaler", None)
    )


def partitions_state(optimizer: Any) -> bool:
    """Whether each rank has only its own part of the master weights and of their state."""
    return any(base.__name__ == "ZeROOptimizer" for base in type(optimizer).__mro__)


def parameters_of(optimizer: Any) -> list[Any]:
    """The parameters that any optimizer updates, be it through copies."""
    if is_deepspeed_optimizer(optimizer):
        return _tensors_at(optimizer, _MODEL_GROUPS)
    groups = getattr(optimizer, "param_groups", ())
    return [parameter for group in groups for parameter in group["params"]]


def master_weights(optimizer: Any) -> list[Any]:
    return _tensors_at(optimizer, _MASTER_WEIGHTS)


def state_tensors(optimizer: Any) -> list[Any]:
    return _tensors(getattr(vars(optimizer).get("optimizer"), "state", None))


def gradients(optimizer: Any) -> list[Any]:
    return _tensors_at(optimizer, _GRADIENTS)


def buckets(optimizer: Any) -> list[Any]:
    """The buffers in which gradients are collected for a collective."""
    return _tensors([bucket.buffer for bucket in vars(optimizer).get("ipg_buckets", {}).values()])


def partition_of(parameter: Any) -> Any:
    """This rank's elements of a ZeRO-3 parameter, without the padding, which is never set."""
    partition = parameter.ds_tensor
    start = parameter.ds_process_group.rank() * partition.ds_numel
    return partition.detach()[: max(0, parameter.ds_numel - start)]


def is_on_disk(tensor: Any) -> bool:
    """Whether ZeRO-3 has offloaded the parameter's partition to NVMe."""
    partition = getattr(tensor, "ds_tensor", None)
    return partition is not None and partition.numel() < partition.ds_numel


def name_of(part: Any) -> str:
    """Of a module or a parameter of the engine's model, or "" for any other."""
    debug = sys.modules.get("deepspeed.utils.debug")
    for table in ("module_names", "param_names"):
        names: Any = getattr(debug, table, {})
        if part in names:
            return str(names[part])
    return ""


def _tensors_at(optimizer: Any, names: Iterable[str]) -> list[Any]:
    return _tensors([vars(optimizer).get(name) for name in names])


def _tensors(value: Any) -> list[Any]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [tensor for item in value for tensor in _tensors(item)]
    if isinstance(value, sys.modules["torch"].Tensor):
        return [value]
    return []
