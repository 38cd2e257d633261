"""The weights of which a rank holds only a part, under FSDP, DTensor or ZeRO-3."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

Scheme = Literal["FSDP", "DTensor", "ZeRO-3"]


class ShardedParameter(NamedTuple):
    name: str
    scheme: Scheme
    shape: tuple[int, ...]  # in full
    held: tuple[int, ...]  # what the rank sees of it while it is not gathered
    parts: int


def flat_parameter_of(module: Any) -> Any:
    """If it is an FSDP wrapper, the one tensor that holds its weights."""
    return getattr(vars(module).get("_handle"), "flat_param", None)


def parts_of(tensor: Any) -> int:
    """Between how many ranks a DTensor or a ShardedTensor is split. 1 for any other."""
    if hasattr(type(tensor), "local_shards"):
        return len({shard.placement.rank() for shard in tensor.metadata().shards_metadata})
    parts = 1
    for dimension, placement in enumerate(getattr(tensor, "placements", ())):
        if not placement.is_replicate():
            parts *= tensor.device_mesh.size(dimension)
    return parts


def sharded_parameters(root: Any) -> Iterator[ShardedParameter]:
    for path, module in root.named_modules():
        prefix = f"{path}." if path else ""
        if flat_parameter_of(module) is not None and module._handle.uses_sharded_strategy:
            yield from _in_flat_parameter(module._handle, prefix)
        for name, tensor in module.named_parameters(path, recurse=False):
            if hasattr(tensor, "ds_shape"):
                parts = tensor.ds_process_group.size()
                yield ShardedParameter(name, "ZeRO-3", tuple(tensor.ds_shape), (0,), parts)
            elif (parts := parts_of(tensor)) > 1:
                held = tuple(tensor._local_tensor.shape)
                yield ShardedParameter(name, "DTensor", tuple(tensor.shape), held, parts)


def _in_flat_parameter(handle: Any, prefix: str) -> Iterator[ShardedParameter]:
    flat, parts = handle.flat_param, handle.world_size
    whole, held = tuple(flat._unpadded_unsharded_size), tuple(flat._sharded_size)
    yield ShardedParameter(f"{prefix}_flat_param", "FSDP", whole, held, parts)
    for name, shape, place in zip(flat._fqns, flat._shapes, flat._shard_param_infos, strict=True):
        held = (place.numel_in_shard or 0,)
        yield ShardedParameter(prefix + name, "FSDP", tuple(shape), held, parts)
