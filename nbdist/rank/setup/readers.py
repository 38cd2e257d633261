"""The settings of live objects. Reading them changes nothing, and waits for no GPU."""

import sys
from typing import Any

from nbdist.common.weight_names import plain_name
from nbdist.rank.core.stage_facts import model_facts, size_of
from nbdist.rank.introspect.modules import module_text
from nbdist.rank.introspect.tensors import is_sharded, plain
from nbdist.rank.probes.software import library_versions
from nbdist.rank.silent.fingerprints import checksum

SAMPLED_WEIGHTS = 32  # tensors
WINDOW = 512  # elements of each

Values = dict[str, Any]


def versions() -> Values:
    packages = (name for name in list(sys.modules) if "." not in name and name[:1] != "_")
    foreign = (name for name in packages if name not in sys.stdlib_module_names)
    found = {name: module_text(name, "__version__") for name in foreign if name != "nbdist"}
    found["CUDA"] = module_text("torch.version", "cuda")
    known = {name: version for name, version in found.items() if version}
    return {"Python": ".".join(map(str, sys.version_info[:3]))} | known | library_versions()


def torch_switches() -> Values:
    """Inside the first forward, so that its autocast shows."""
    torch = sys.modules["torch"]
    matmul = torch.backends.cuda.matmul
    if precision := getattr(matmul, "fp32_precision", None):  # then the older switch may raise
        tf32 = precision == "tf32"
    else:
        tf32 = matmul.allow_tf32
    return {
        "seed": torch.initial_seed(),
        "autocast": _autocast(torch),
        "default dtype": torch.get_default_dtype(),
        "allow_tf32": tf32,
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        "cudnn.benchmark": torch.backends.cudnn.benchmark,
        "cudnn.deterministic": torch.backends.cudnn.deterministic,
    }


def _autocast(torch: Any) -> Any:
    for kind in ("cuda", "cpu"):
        if torch.is_autocast_enabled(kind):
            return torch.get_autocast_dtype(kind)
    # accelerate turns it on only inside the model's call.
    state = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
    return getattr(state, "_shared_state", {}).get("_mixed_precision", "no")


def model_settings(model: Any) -> Values:
    """With the configs of transformers and peft."""
    while (inner := _wrapped_by(model)) is not None:
        model = inner
    facts, parameters = model_facts(model), list(model.parameters())
    # fully_shard gives a module a class of its own.
    values: Values = {"model": type(model).__name__.removeprefix("FSDP"), "dtype": facts["dtype"]}
    if not any(hasattr(p, "_fsdp_flattened") or hasattr(p, "_is_flat_param") for p in parameters):
        values["parameters"] = facts["parameters"]  # FSDP1 shows only this rank's
        values["trainable"] = f"{size_of(p for p in parameters if p.requires_grad):,}"
    for part in model.modules():
        own = vars(part)
        if isinstance(own.get("peft_config"), dict):
            values.setdefault("peft", own["peft_config"])
        if hasattr(type(own.get("config")), "to_diff_dict"):
            values.setdefault("config", _config(own["config"]))
    return values


def _wrapped_by(model: Any) -> Any:
    children = model._modules
    return next((child for name, child in children.items() if not plain_name(name)), None)


def _config(config: Any) -> Values:
    """Saving a model fills in some of these, and others only repeat a version."""
    left_out = ("architectures", "transformers_version", "id2label", "label2id")
    return {name: value for name, value in vars(config).items() if name not in left_out}


def weight_checksums(model: Any) -> list[Any]:
    """Of a few weights, as tensors. Shards differ with the number of ranks, so they give none."""
    parameters = list(model.parameters())
    if any(map(is_sharded, parameters)):
        return []
    chosen = map(plain, parameters[:: (len(parameters) // SAMPLED_WEIGHTS) | 1])
    readable = (tensor for tensor in chosen if tensor is not None and tensor.is_contiguous())
    return [checksum(tensor.view(-1)[:WINDOW]) for tensor in readable]


def optimizer_settings(optimizer: Any) -> Values:
    values: Values = {"optimizer": type(optimizer).__name__}
    groups = getattr(optimizer, "param_groups", [])
    for number, group in enumerate(groups):
        own = {name: value for name, value in group.items() if not name.startswith("param")}
        own["lr"] = own.pop("initial_lr", own.get("lr"))  # the steps show what a scheduler does
        if number:
            own = {f"group {number}": own}
        values |= own
    return values


def training_arguments(arguments: Any) -> Values:
    fields = arguments.__dataclass_fields__
    return {n: v for n, v in vars(arguments).items() if n in fields and not n.startswith("_")}
