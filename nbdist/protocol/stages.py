"""The stages of a run, and the names for the code between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class LogPattern(NamedTuple):
    regex: str
    priority: int = 0  # where several stages match, the highest wins, and then the earliest


@dataclass(frozen=True)
class Stage:
    name: str
    short_name: str  # heads its column on the dashboard
    repeats: bool = False
    expected: bool = True  # it has a column before any rank has reached it
    builds_the_run: bool = True  # as opposed to being a part of a training step
    # The module that defines each call, and its name there. A run of one is a run of the stage.
    calls: tuple[tuple[str, str], ...] = ()
    in_stack: LogPattern | None = None  # matches `file:function` of a frame in a log
    in_code: LogPattern | None = None  # matches a source line, where a log has no more than that


STAGE_TABLE = (
    Stage(
        "init_process_group",
        "init",
        calls=(("torch.distributed.distributed_c10d", "init_process_group"),),
        in_stack=LogPattern(
            r":(?:init_process_group|_env_rendezvous_handler|_create_c10d_store)$|:init_dist\w*$", 1
        ),
        in_code=LogPattern(r"init_process_group\(", 1),
    ),
    Stage(
        "model_load",
        "load",
        repeats=True,
        calls=(
            ("transformers.modeling_utils", "PreTrainedModel.from_pretrained"),
            ("transformers.modeling_utils", "PreTrainedModel._from_config"),
            ("diffusers.models.modeling_utils", "ModelMixin.from_pretrained"),
        ),
        in_stack=LogPattern(r"(?:modeling_utils|auto_factory)\.py:_?from_(?:pretrained|config)$"),
        in_code=LogPattern(r"(?:Model|For[A-Z])\w*\.from_pretrained\(|= load_model\("),
    ),
    Stage(
        "lora_wrap",
        "lora",
        repeats=True,
        calls=(
            ("peft.mapping_func", "get_peft_model"),
            ("peft.peft_model", "PeftModel.from_pretrained"),
            ("peft.peft_model", "PeftModel.add_adapter"),
            ("transformers.integrations.peft", "PeftAdapterMixin.add_adapter"),
        ),
        in_stack=LogPattern(
            r":(?:get_peft_model|inject_adapter|add_adapter)$|peft_model\.py:(?:from_p|_*init)", 1
        ),
        in_code=LogPattern(r"get_peft_model\(|PeftModel\w*\.from_pretrained\(", 1),
    ),
    Stage(
        "distribute",
        "distribute",
        repeats=True,
        calls=(
            ("torch.nn.parallel.distributed", "DistributedDataParallel.__init__"),
            (
                "torch.distributed.fsdp.fully_sharded_data_parallel",
                "FullyShardedDataParallel.__init__",
            ),
            ("deepspeed", "initialize"),
        ),
        in_stack=LogPattern(
            r"(?:parallel/distributed|fully_sharded_data_parallel|runtime/engine)\.py:_*init_*$"
            r"|:(?:fully_shard|prepare_model|_prepare_deepspeed)$"
            r"|:_verify_param_shape_across_processes$|deepspeed/_*init_*\.py:initialize$"
        ),
        in_code=LogPattern(
            r"\b(?:DDP|DistributedDataParallel|FSDP|deepspeed\.initialize|\.prepare)\("
        ),
    ),
    # The rest need more than a hook on one call, and are found by the rank's `TrainingHooks`.
    Stage(
        "generate",
        "generate",
        expected=False,
        builds_the_run=False,
        in_stack=LogPattern(r":generate$|generation[/_]utils\.py:", 1),
        in_code=LogPattern(r"\.generate\("),
    ),
    Stage(
        "first_forward",
        "forward",
        builds_the_run=False,
        in_stack=LogPattern(
            r":(?:forward|_call_impl|_wrapped_call_impl|compute_loss)$|nn/functional\.py"
        ),
        in_code=LogPattern(
            r"\bF\.\w+\(|forward_call\(|torch\.embedding\(|= (?:self\.)?model\(", -1
        ),
    ),
    Stage(
        "first_backward",
        "backward",
        builds_the_run=False,
        in_stack=LogPattern(r":(?:backward|_engine_run_backward)$", 1),
        in_code=LogPattern(r"\.backward\(|run_backward\("),
    ),
    Stage(
        "optimizer_step",
        "step",
        builds_the_run=False,
        in_stack=LogPattern(
            r"(?:optim|zero/|fp16/|grad_scaler|engine)[^:]*:_?(?:step|unscale_|unscale_grads_)$"
            r"|torch/optim/(?!optimizer|lr_)\w+\.py:(?!__init__)"
        ),
        in_code=LogPattern(r"(?:optim\w*|opt|scaler)\.step\(|\bexp_avg|torch\._foreach_"),
    ),
)

STAGES = {stage.name: stage for stage in STAGE_TABLE}
HAPPEN_ONCE = frozenset(stage.name for stage in STAGE_TABLE if not stage.repeats)


def position(completed: Sequence[str], current: str | None) -> str:
    """Name where a rank is, as a verdict does."""
    if current is not None:
        return current
    if "optimizer_step" in completed:
        return "training"
    if completed:
        return f"after_{completed[-1]}"
    return "startup"
