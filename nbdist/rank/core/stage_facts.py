"""The key facts of each stage. Reading them issues no collective and draws no random number."""

import math
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from nbdist.protocol.events import Wrapper
from nbdist.rank.core.hooks import StageObjects
from nbdist.rank.introspect.cuda import current_gpu
from nbdist.rank.introspect.tensors import local, plain, shard_of, short_dtype, unobserved
from nbdist.rank.introspect.zero import is_engine, parameters_of


class Fact(NamedTuple):
    """For a fact that is not simply compared by its text."""

    text: str
    comparable: str | float | None  # None: it is unknown, or differs with the number of ranks


Facts = dict[str, str | Fact]

PENDING = Fact("unavailable: the GPU is still busy", None)

_WRAPPERS: dict[str, Wrapper] = {
    "DistributedDataParallel": "ddp",
    "FullyShardedDataParallel": "fsdp",
    "FSDPModule": "fsdp",
    "DeepSpeedEngine": "deepspeed",
}


def facts_of(objects: StageObjects, *, read_tensors: bool) -> dict[str, Fact]:
    read = READERS.get(objects.name or "")
    if read is None:
        return {}
    try:
        facts = read(objects, read_tensors)
    except Exception as error:  # models are the user's own, and may be anything
        facts = {"facts": Fact(f"unavailable: {type(error).__name__}: {error}"[:200], None)}
    return {name: Fact(f, f) if isinstance(f, str) else f for name, f in facts.items()}


def wrapper_of(objects: StageObjects) -> Wrapper | None:
    if objects.name != "distribute":
        return None
    bases = (base.__name__ for base in type(objects.model).__mro__)
    return next((_WRAPPERS[base] for base in bases if base in _WRAPPERS), "other")


def _placement(parameters: list[Any]) -> Fact:
    """Each rank has a GPU of its own; only a model that is spread over several is news."""
    text = _shares(parameters, lambda parameter: parameter.device)
    devices = {parameter.device for parameter in parameters}
    return Fact(text, devices.pop().type if len(devices) == 1 else text)


def size_of(parameters: Iterable[Any]) -> int:
    # DeepSpeed's ZeRO-3 leaves empty tensors that know their real size.
    return sum(getattr(parameter, "ds_numel", parameter.numel()) for parameter in parameters)


def _shares(parameters: list[Any], key: Callable[[Any], object]) -> str:
    counts: Counter[str] = Counter()
    for parameter in parameters:
        counts[str(key(parameter))] += size_of([parameter])
    if len(counts) <= 1:
        return next(iter(counts), "none")
    total = counts.total() or 1
    return ", ".join(f"{name} ({count / total:.1%})" for name, count in counts.most_common())


def _shapes(value: Any, depth: int = 0) -> str:
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"{list(value.shape)} {short_dtype(value)}"
    if depth < 3 and isinstance(value, Mapping):
        described = ((key, _shapes(item, depth + 1)) for key, item in value.items())
        return ", ".join(f"{key} {shape}" for key, shape in described if shape)
    if depth < 3 and isinstance(value, list | tuple):
        return ", ".join(filter(None, (_shapes(item, depth + 1) for item in value[:8])))
    return ""


def _group(_: StageObjects, __: bool) -> Facts:
    dist, gpu = sys.modules["torch.distributed"], current_gpu()
    backend = str(dist.get_backend())
    if gpu is not None:
        device = f"cuda:{gpu}"
    elif "nccl" in backend:
        device = "not set yet"
    else:
        device = "cpu"
    return {
        "backend": backend,
        "world size": Fact(str(dist.get_world_size()), None),
        "device": Fact(device, None),
    }


def _model(objects: StageObjects, _: bool) -> Facts:
    return model_facts(objects.model)


def model_facts(model: Any) -> Facts:
    parameters = list(model.parameters())
    return {
        "model": type(model).__name__,
        "parameters": f"{size_of(parameters):,}",
        "dtype": _shares(parameters, short_dtype),
        "placement": _placement(parameters),
    }


def _adapter(objects: StageObjects, _: bool) -> Facts:
    parameters = list(objects.model.parameters())
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    modules = objects.model.named_modules()
    targets = Counter(name.rpartition(".")[2] for name, m in modules if "base_layer" in m._modules)
    share = size_of(trainable) / (size_of(parameters) or 1)
    return {
        "trainable": f"{size_of(trainable):,} of {size_of(parameters):,} ({share:.2%})",
        "target modules": ", ".join(f"{name} ×{n}" for name, n in targets.items()) or "none",
        "trainable dtype": _shares(trainable, short_dtype),
    }


def _wrapper(objects: StageObjects, _: bool) -> Facts:
    model = objects.model
    parameters = list(model.parameters())
    bases = {base.__name__ for base in type(model).__mro__}
    sharded = any(hasattr(parameter, "_local_tensor") for parameter in parameters)
    if sharded and "FSDPModule" in bases:
        wrapper_name = "fully_shard"
    elif not bases.isdisjoint(_WRAPPERS):
        wrapper_name = type(model).__name__
    elif sharded:
        wrapper_name = "parallelize_module"
    else:
        wrapper_name = "PipelineStage"
    return {
        "wrapper": wrapper_name,
        "parameters on this rank": f"{sum(shard_of(p).numel() for p in parameters):,}",
        "placement": _placement(parameters),
    }


def _call(objects: StageObjects, read_tensors: bool) -> Facts:
    output = objects.output
    facts: Facts = {"inputs": _shapes(objects.inputs) or "no tensors"}
    if isinstance(output, Mapping):
        loss = output.get("loss")
    elif isinstance(output, tuple) and output:
        loss = output[0]
    else:
        loss = output
    if getattr(loss, "ndim", None) == 0:
        return facts | {"loss": _number(loss, read_tensors)}
    return facts | {"output": _shapes(output) or type(output).__name__}


def _number(tensor: Any, read_tensors: bool) -> Fact:
    if not read_tensors:
        return PENDING
    return _measured(_read(tensor, lambda values: values.item()))


def _read(tensor: Any, measure: Callable[[Any], float]) -> float:
    with unobserved():
        if (values := plain(tensor)) is not None:
            return measure(values)
    return measure(local(tensor))  # a subclass, which has to see the operators


def _measured(number: float) -> Fact:
    return Fact(f"{number:.6g}", float(number))


def _gradients(objects: StageObjects, read_tensors: bool) -> Facts:
    facts: Facts = {}
    if getattr(objects.inputs, "ndim", None) == 0:
        facts["loss"] = _number(objects.inputs, read_tensors)
    if objects.model is None:
        return facts
    if is_engine(objects.model) and objects.model.zero_optimization_partition_gradients():
        return facts | {"gradients": "in ZeRO's partitions, not on the parameters"}
    trainable = [p for p in objects.model.parameters() if p.requires_grad and p.numel()]
    gradients = [p.grad for p in trainable if p.grad is not None]
    sharded = any(hasattr(p, "_local_tensor") or hasattr(p, "_fsdp_flattened") for p in trainable)
    if sharded:
        label = "gradient norm (this rank's shard)"
    else:
        label = "gradient norm"
    if gradients:
        if read_tensors:
            facts[label] = _measured(_norm(gradients))
        else:
            facts[label] = PENDING
    return facts | {"with a gradient": f"{len(gradients)} of {len(trainable)} trainable tensors"}


def _norm(gradients: list[Any]) -> float:
    merged = (g.coalesce() if g.is_sparse else g for g in gradients)
    return math.hypot(*(_read(g, lambda values: values.norm().item()) for g in merged))


def _optimizer(objects: StageObjects, _: bool) -> Facts:
    groups = objects.optimizer.param_groups
    rates = {group["lr"] for group in groups if isinstance(group.get("lr"), int | float)}
    return {
        "optimizer": type(objects.optimizer).__name__,
        "learning rate": ", ".join(f"{rate:g}" for rate in sorted(rates)) or "not a number",
        "parameters": f"{size_of(parameters_of(objects.optimizer)):,}",
    }


READERS: dict[str, Callable[[StageObjects, bool], Facts]] = {
    "init_process_group": _group,
    "model_load": _model,
    "lora_wrap": _adapter,
    "distribute": _wrapper,
    "generate": _call,
    "first_forward": _call,
    "first_backward": _gradients,
    "optimizer_step": _optimizer,
}
