"""Build a Hugging Face model from its configuration alone."""

from importlib.util import find_spec
from typing import Any

import torch
import torch._dynamo  # in 2.6 it cannot be imported on the meta device, as transformers would

from nbdist.errors import NbdistError
from nbdist.estimation.workload import Workload

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
HEADS = ("SequenceClassification", "TokenClassification", "MaskedLM")


def build_on_meta(workload: Workload) -> Any:
    transformers = _require("transformers")
    config = _read_config(workload.model)
    _check_length(config, workload)
    head = head_of(config)
    with torch.device("meta"):
        try:
            builder = getattr(transformers, f"AutoModelFor{head}")
            model = builder.from_config(
                config, torch_dtype=DTYPES[workload.dtype], trust_remote_code=False
            )
        except ValueError as error:
            raise NbdistError(
                f"{workload.model} is a {config.model_type} model, which transformers cannot build "
                f"as a {head}; estimates cover text models, so bisect the real run instead."
            ) from error
        if workload.checkpointing:
            _enable_checkpointing(model)
        if workload.lora_r:
            model = _add_lora(model, workload)
        return model.train()


def head_of(config: Any) -> str:
    """The task, as the ending of an `AutoModelFor...` class."""
    architecture = (config.architectures or [""])[0]
    if config.is_encoder_decoder:
        usual = "Seq2SeqLM"
    else:
        usual = "CausalLM"
    return next((head for head in HEADS if architecture.endswith(head)), usual)


def make_batch(config: Any, workload: Workload) -> dict[str, torch.Tensor]:
    # Not zeros, which are often the padding token.
    tokens = torch.full((workload.batch_size, workload.seq_len), 5)
    if head_of(config) == "SequenceClassification":
        config.pad_token_id = 0
        return {"input_ids": tokens, "labels": torch.zeros(workload.batch_size, dtype=torch.long)}
    if head_of(config) == "TokenClassification":
        labels = torch.zeros_like(tokens)
    else:
        labels = tokens
    return {"input_ids": tokens, "labels": labels}


def materialise(model: torch.nn.Module) -> None:
    """Move from `meta` to the CPU, where fused attention is chosen. Tied weights stay tied."""
    twins: dict[torch.Tensor, torch.nn.Parameter] = {}
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if old not in twins:
                twins[old] = torch.nn.Parameter(_on_cpu(old), old.requires_grad)
            module._parameters[name] = twins[old]
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            module._buffers[name] = _on_cpu(buffer)


def _on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    return torch.zeros(tensor.shape, dtype=tensor.dtype)


def _require(library: str) -> Any:
    if find_spec(library) is None:
        raise NbdistError(f"This estimate needs {library}; install it with pip install {library}.")
    return __import__(library)


def _read_config(model: str) -> Any:
    try:
        return _require("transformers").AutoConfig.from_pretrained(model, trust_remote_code=False)
    except Exception as error:  # the hub, JSON and each configuration class have their own kinds
        reason = str(error).strip().splitlines()[0].split(". ")[0].rstrip(".")
        raise NbdistError(
            f"Cannot read the configuration of {model} ({reason}); give a hub name, a model's "
            "folder or a config.json of an architecture that transformers includes."
        ) from error


def _check_length(config: Any, workload: Workload) -> None:
    """Rotary models run beyond their nominal length. A table of positions does not."""
    longest = getattr(config, "max_position_embeddings", None)
    rotary = any(key.startswith(("rope", "rotary")) for key in config.to_dict())
    if longest and not rotary and workload.seq_len > longest > 0:
        raise NbdistError(
            f"{workload.model} has only {longest} positions; give a --seq-len of at most that."
        )


def _enable_checkpointing(model: Any) -> None:
    if not model.supports_gradient_checkpointing:
        raise NbdistError(f"{type(model).__name__} has no checkpointing; drop --checkpointing.")
    model.gradient_checkpointing_enable({"use_reentrant": False})


def _add_lora(model: Any, workload: Workload) -> Any:
    peft = _require("peft")
    targets = workload.lora_targets
    layers = sorted({name.rpartition(".")[2] for name, _ in linear_layers(model)})
    way_out = f"give --lora-targets from {', '.join(layers)}, or all-linear."
    if targets == ("all-linear",):
        targets = tuple(layers)
    names = [f".{name}" for name, _ in model.named_modules()]
    for target in targets:  # peft lets a misspelt one pass if another matches
        if not any(name.endswith(f".{target}") for name in names):
            raise NbdistError(f"{workload.model} has no layer named {target}; {way_out}")
    config = peft.LoraConfig(r=workload.lora_r, target_modules=list(targets) or None)
    try:
        return peft.get_peft_model(model, config)
    except ValueError as error:
        raise NbdistError(f"peft finds no layer of {workload.model} to adapt; {way_out}") from error


def linear_layers(model: Any) -> list[tuple[str, Any]]:
    """Those that LoRA adapts and quantisation shrinks: all but the output head."""
    kinds = (torch.nn.Linear, _require("transformers").pytorch_utils.Conv1D)
    head = model.get_output_embeddings()
    return [
        (name, module)
        for name, module in model.named_modules()
        if isinstance(module, kinds) and module is not head
    ]
