"""The variables through which `accelerate launch` hands its settings to the ranks.

accelerate's own functions would give the same, at the price of importing torch in the kernel.
A test compares the two.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from nbdist.errors import NbdistError
from nbdist.launching.flags import whole_number
from nbdist.machine.inventory import Inventory

Settings = dict[str, object]


class Setting(NamedTuple):
    default: object = None  # None: no variable unless the setting is given
    write: Callable[[object], str] = str
    variable: str | None = None  # None: the group's prefix, then the setting's name


def _lower(value: object) -> str:
    return str(value).lower()


def _bit(value: object) -> str:
    """A flag's `true` becomes 1, and the file's stays True. The ranks read both."""
    truth = _lower(value) in ("y", "yes", "t", "true", "on", "1")
    if isinstance(value, str):
        return str(int(truth))
    return str(value)


_DYNAMO = {
    "dynamo_backend": Setting("no", lambda value: str(value).upper()),
    "dynamo_mode": Setting("default"),
    "dynamo_use_dynamic": Setting(),
    "dynamo_use_fullgraph": Setting(False),
    "dynamo_use_regional_compilation": Setting(False),
}
_FSDP = {
    "fsdp_activation_checkpointing": Setting(False, _lower),
    "fsdp_activation_checkpointing_offload": Setting(False, _lower),
    "fsdp_auto_wrap_policy": Setting(),
    "fsdp_backward_prefetch": Setting(),
    "fsdp_cpu_ram_efficient_loading": Setting(True, _lower),
    "fsdp_forward_prefetch": Setting(False, _lower),
    "fsdp_ignored_modules": Setting(),
    "fsdp_min_num_params": Setting(100_000_000),
    "fsdp_offload_params": Setting(False, _lower),
    "fsdp_reshard_after_forward": Setting(True, _lower),
    "fsdp_sharding_strategy": Setting("FULL_SHARD"),
    "fsdp_state_dict_type": Setting(),
    "fsdp_sync_module_states": Setting(True, _lower),
    "fsdp_transformer_layer_cls_to_wrap": Setting(variable="FSDP_TRANSFORMER_CLS_TO_WRAP"),
    "fsdp_use_orig_params": Setting(True, _lower),
    "fsdp_version": Setting(1),
}
_DEEPSPEED = {
    "deepspeed_config_file": Setting(variable="ACCELERATE_DEEPSPEED_CONFIG_FILE"),
    "deepspeed_moe_layer_cls_names": Setting(variable="ACCELERATE_DEEPSPEED_MOE_LAYER_CLS_NAMES"),
    "gradient_accumulation_steps": Setting(variable="ACCELERATE_GRADIENT_ACCUMULATION_STEPS"),
    "gradient_clipping": Setting(None, _lower, "ACCELERATE_GRADIENT_CLIPPING"),
    "offload_optimizer_device": Setting(None, _lower),
    "offload_param_device": Setting(None, _lower),
    "zero3_init_flag": Setting(None, _lower, "ACCELERATE_DEEPSPEED_ZERO3_INIT"),
    "zero3_save_16bit_model": Setting(None, _lower),
    "zero_stage": Setting(),
}
_FP8 = {
    "fp8_amax_compute_algo": Setting("most_recent"),
    "fp8_amax_history_len": Setting(1024),
    "fp8_backend": Setting(),
    "fp8_enable_fsdp_float8_all_gather": Setting("true", _bit),
    "fp8_format": Setting("HYBRID"),
    "fp8_interval": Setting(1),
    "fp8_margin": Setting(0),
    "fp8_pad_inner_dim": Setting("true", _bit),
    "fp8_use_autocast_during_eval": Setting(False),
}
_PARALLELISM = {
    "parallelism_config_cp_backend": Setting("torch"),
    "parallelism_config_cp_size": Setting(1),
    "parallelism_config_dp_replicate_size": Setting(1),
    "parallelism_config_dp_shard_size": Setting(1),
    "parallelism_config_sp_backend": Setting("deepspeed"),
    "parallelism_config_sp_size": Setting(1),
    "parallelism_config_tp_size": Setting(1),
}
_CONTEXT_PARALLELISM = {"parallelism_config_cp_comm_strategy": Setting("allgather")}
_SEQUENCE_PARALLELISM = {
    "parallelism_config_sp_attn_implementation": Setting("sdpa"),
    "parallelism_config_sp_seq_length": Setting("None"),
    "parallelism_config_sp_seq_length_is_variable": Setting(True),
}
SETTINGS = (
    *(*_DYNAMO, *_FSDP, *_DEEPSPEED, *_FP8, "fp8_override_linear_precision"),
    *(*_PARALLELISM, *_CONTEXT_PARALLELISM, *_SEQUENCE_PARALLELISM),
)
MODE_NEEDED = dict.fromkeys(_FSDP, "FSDP") | dict.fromkeys(_DEEPSPEED, "DEEPSPEED")
_PRECISIONS = ("no", "fp16", "bf16", "fp8")


def variables(
    mode: str, settings: Settings, deepspeed_keys: list[object], env: Mapping[str, str]
) -> dict[str, str]:
    """`deepspeed_keys` are the settings that came from the config file."""
    found = _general(settings) | _precision(settings)
    if mode == "DEEPSPEED":
        found |= _deepspeed(settings, deepspeed_keys, env)
    else:
        threads = whole_number(settings["num_cpu_threads_per_process"], "The thread count")
        found |= _group("ACCELERATE_", _DYNAMO, settings) | {"OMP_NUM_THREADS": str(threads)}
    if mode == "FSDP":
        found |= _group("", _FSDP, settings) | {"ACCELERATE_USE_FSDP": "true"}
    if mode == "MULTI_CPU":
        found |= {"KMP_AFFINITY": "granularity=fine,compact,1,0", "KMP_BLOCKTIME": "1"}
    elif settings.get("use_parallelism_config"):
        found |= _parallelism(settings)
    return found


def workarounds(inventory: Inventory) -> dict[str, str]:
    """On RTX 40 cards with an older driver, accelerate's ranks refuse to start without these."""
    affected = any("RTX 40" in (gpu.name or "") for gpu in inventory.gpus)
    if not (affected and len(inventory.gpus) > 1 and inventory.driver):
        return {}
    driver = [int(part) for part in inventory.driver.split(".") if part.isdigit()]
    if driver < [550, 40, 7]:
        return {"NCCL_P2P_DISABLE": "1", "NCCL_IB_DISABLE": "1"}
    return {}


def _group(prefix: str, group: dict[str, Setting], settings: Settings) -> dict[str, str]:
    return {
        setting.variable or prefix + name.upper(): setting.write(value)
        for name, setting in group.items()
        if (value := settings.get(name, setting.default)) is not None
    }


def _general(settings: Settings) -> dict[str, str]:
    found = {
        "ACCELERATE_DEBUG_MODE": settings.get("debug") and "true",
        "ACCELERATE_CPU_AFFINITY": settings.get("enable_cpu_affinity") and "1",
        "CUDA_VISIBLE_DEVICES": settings.get("gpu_ids") != "all" and settings.get("gpu_ids"),
        "ROLE_NAME": settings.get("role"),
    }
    return {name: str(value) for name, value in found.items() if value}


def _precision(settings: Settings) -> dict[str, str]:
    precision = _lower(settings.get("mixed_precision", "no"))
    if precision not in _PRECISIONS:
        raise NbdistError(
            f"accelerate's mixed_precision must be one of {', '.join(_PRECISIONS)}, "
            f"not {precision!r}."
        )
    found = {"ACCELERATE_MIXED_PRECISION": precision}
    if precision == "fp8":
        given = settings.get("fp8_override_linear_precision", [False] * 3)
        if isinstance(given, list):
            overrides = given
        else:
            overrides = str(given).split(",")
        for product, override in zip(("FPROP", "DGRAD", "WGRAD"), overrides, strict=False):
            found[f"ACCELERATE_FP8_OVERRIDE_{product}"] = _bit(override)
        found |= _group("ACCELERATE_", _FP8, settings)
    return found


def _deepspeed(settings: Settings, keys: list[object], env: Mapping[str, str]) -> dict[str, str]:
    search_path = filter(None, [*env.get("PYTHONPATH", "").split(":"), str(Path.cwd())])
    return _group("ACCELERATE_DEEPSPEED_", _DEEPSPEED, settings) | {
        "ACCELERATE_CONFIG_DS_FIELDS": ",".join(map(_lower, keys)),
        "ACCELERATE_USE_DEEPSPEED": "true",
        "PYTHONPATH": ":".join(search_path),
    }


def _parallelism(settings: Settings) -> dict[str, str]:
    group = dict(_PARALLELISM)
    if str(settings.get("parallelism_config_cp_size", 1)) != "1":
        group |= _CONTEXT_PARALLELISM
    if str(settings.get("parallelism_config_sp_size", 1)) != "1":
        group |= _SEQUENCE_PARALLELISM
    return _group("", group, settings) | {"ACCELERATE_USE_PARALLELISM_CONFIG": "true"}
