"""Whether a failing call was given a weight of which this rank holds only a shard."""

import ast
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from nbdist.common.weight_names import plain_name
from nbdist.protocol.evidence import ShardedWeight
from nbdist.rank.introspect.shards import flat_parameter_of
from nbdist.rank.introspect.syntax import around
from nbdist.rank.introspect.tensors import is_tensor, local
from nbdist.rank.probes.error_context import ErrorContext
from nbdist.rank.probes.source import (
    enclosing_contexts,
    header,
    is_module,
    named_on_line,
)

_GATHERING = re.compile(r"summon_full_params|GatheredParameters|unwrap_model_for_generation")
_FROM_TORCH = (RuntimeError, AssertionError, IndexError, ValueError, AttributeError)


class Shard(NamedTuple):
    name: str
    scheme: Any
    owner: Any
    attribute: str
    shape: tuple[int, ...]  # in full

    @property
    def tensor(self) -> Any:
        if self.scheme == "ZeRO-3":  # getattr would gather it, if the error came in a forward
            return dict.get(self.owner._parameters, self.attribute)
        return getattr(self.owner, self.attribute, None)


def sharded_weight(context: ErrorContext) -> Iterator[ShardedWeight]:
    if not isinstance(context.error, _FROM_TORCH) or not context.user_frames:
        return
    shard = next((shard for shard in _shards(context) if _was_used(context, shard)), None)
    if shard is None:
        return
    lines = [(frame.f_code.co_filename, line) for frame, line in context.user_frames]
    gathering = any(_GATHERING.search(text) for at in lines for text in enclosing_contexts(*at))
    held = _held(shard.tensor)
    yield ShardedWeight(shard.name, shard.scheme, held, shard.shape, _call(context), gathering)


def _shards(context: ErrorContext) -> Iterator[Shard]:
    roots = [*context.runtime.wrappers, context.model]
    for root in sorted(filter(is_module, roots), key=lambda root: -len(list(root.modules()))):
        names = {id(part): name for name, part in root.named_modules()}
        fsdp2 = any(hasattr(type(part), "set_requires_gradient_sync") for part in root.modules())
        for part in root.modules():
            for scheme, owner, attribute, shape in _own_shards(part, fsdp2):
                name = plain_name(f"{names.get(id(owner), '')}.{attribute}".lstrip("."))
                yield Shard(name, scheme, owner, attribute, tuple(shape))


def _own_shards(module: Any, fsdp2: bool) -> Iterator[tuple[str, Any, str, Any]]:
    flat = flat_parameter_of(module)
    if flat is not None:
        for (attribute, owner, _), shape in zip(flat._param_infos, flat._shapes, strict=True):
            if not _is_whole(getattr(owner, attribute, None), shape):
                yield "FSDP", owner, attribute, shape
    for attribute, parameter in module.named_parameters(recurse=False):
        if hasattr(parameter, "ds_shape") and parameter.shape != parameter.ds_shape:
            yield "ZeRO-3", module, attribute, parameter.ds_shape
        elif fsdp2 and hasattr(parameter, "_local_tensor"):
            yield "fully_shard", module, attribute, parameter.shape


def _is_whole(tensor: Any, shape: Any) -> bool:
    return is_tensor(tensor) and tensor.shape == shape and tensor.untyped_storage().size() > 0


def _was_used(context: ErrorContext, shard: Shard) -> bool:
    error, tensor = context.error, shard.tensor
    if isinstance(error, AttributeError):
        return error.obj is shard.owner and error.name == shard.attribute
    if shard.scheme == "fully_shard" and not re.search("DTensor|Mesh|shard", context.message):
        return False  # a DTensor acts as the whole weight, so other errors are ordinary ones
    if context.running and context.running[-1] is shard.owner:
        return not context.record.frames[-1].user or any(
            v is tensor for v in context.named.values()
        )
    return tensor is not None and any(value is tensor for value in context.named.values())


def _held(tensor: Any) -> str:
    if not is_tensor(tensor) or not local(tensor).untyped_storage().size():
        return "none of it"
    flat = "a flat " if tensor.ndim == 1 else ""
    return f"{flat}{list(local(tensor).shape)}"


def _call(context: ErrorContext) -> str:
    """The user's call that entered the model, or else what the line does with the weight."""
    outside = [e for e in context.user_frames if not is_module(e[0].f_locals.get("self"))]
    frame, line = (outside or context.user_frames)[-1]
    parts = [p for node in around(frame.f_code.co_filename, line)[:1] for p in header(node)]
    calls = [node for part in parts for node in ast.walk(part) if isinstance(node, ast.Call)]
    entered = {f.f_code.co_name for f, _ in context.frames}
    names, values = [ast.unparse(call.func) for call in calls], named_on_line(frame, line)
    taken = [
        name for name in names if is_module(values.get(name)) and values[name] in context.running
    ]
    taken = taken or [name for name in names if name.rpartition(".")[2] in entered] or names
    if taken:
        return f"{taken[0]}()"
    if parts:
        return ast.unparse(parts[-1])
    return "the call"
