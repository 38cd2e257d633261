"""The line of `accelerate launch`, with its config file."""

import os
from pathlib import Path
from typing import Any

import psutil

from nbdist.errors import NbdistError
from nbdist.launching.config_file import read_config
from nbdist.launching.flags import Flags, Grammar, port_number, whole_number
from nbdist.launching.launchers.accelerate_variables import (
    MODE_NEEDED,
    SETTINGS,
    Settings,
    variables,
)
from nbdist.launching.launchers.torchrun import NO_RESTARTS, OWN_OUTPUT, OWN_WATCH, program_words
from nbdist.launching.parsed_command import ParsedCommand
from nbdist.launching.spec import Rendezvous

_ONE_MACHINE = "it is for several machines"
_RETIRED = "only older versions of accelerate have it"
_RETIRED_SWITCHES = ("ipex", "use_tp", "use_xpu")
_NOT_HONOURED = {
    **dict.fromkeys((*_RETIRED_SWITCHES, "fp8_opt_level", "mpirun_ccl", "tp_size"), _RETIRED),
    "deepspeed_exclusion_filter": _ONE_MACHINE,
    "deepspeed_hostfile": _ONE_MACHINE,
    "deepspeed_inclusion_filter": _ONE_MACHINE,
    "log_dir": OWN_OUTPUT,
    "max_restarts": NO_RESTARTS,
    "monitor_interval": OWN_WATCH,
    "mpirun_hostfile": OWN_WATCH,
    "offload_optimizer_nvme_path": "accelerate passes it to no rank either",
    "offload_param_nvme_path": "accelerate passes it to no rank either",
    "tee": OWN_OUTPUT,
}
_VALUED = (
    *("config_file", "deepspeed_multinode_launcher", "gpu_ids", "machine_rank", "role"),
    *("main_process_ip", "main_process_port", "main_training_function", "mixed_precision"),
    *("num_cpu_threads_per_process", "num_machines", "num_processes", "rdzv_backend", "rdzv_conf"),
)
_MODE_FLAGS = {
    "multi_gpu": "MULTI_GPU",
    "use_fsdp": "FSDP",
    "use_deepspeed": "DEEPSPEED",
    "use_megatron_lm": "MEGATRON_LM",
    "tpu": "XLA",
}
_SWITCHES = (
    *_MODE_FLAGS,
    *_RETIRED_SWITCHES,
    *("cpu", "debug", "downcast_bf16", "enable_cpu_affinity", "module", "no_python", "quiet"),
    *("dynamo_use_dynamic", "dynamo_use_fullgraph", "dynamo_use_regional_compilation"),
    *("fp8_use_autocast_during_eval", "same_network", "use_parallelism_config"),
)
ACCELERATE = Grammar(
    "accelerate launch",
    valued=[name for name in (*_VALUED, *_NOT_HONOURED, *SETTINGS) if name not in _SWITCHES],
    switches=_SWITCHES,
    aliases={"-m": "module", "-q": "quiet", "-t": "tee"},
)
_MODES = ("NO", "MULTI_CPU", "MULTI_GPU", "FSDP", "DEEPSPEED")
# Each section of the file, and the prefix that its keys may leave out.
_SECTIONS = {
    "deepspeed_config": "",
    "dynamo_config": "dynamo_",
    "fp8_config": "fp8_",
    "fsdp_config": "fsdp_",
    "mpirun_config": "",
    "parallelism_config": "",
}
_FILE_KEYS = ("compute_environment", "distributed_type", "fp16", "use_cpu")
# `accelerate config` writes these into every file, and a launch on GPUs reads none of them.
_IDLE_KEYS = ("tpu_", "command", "enable_cpu_affinity", "megatron_lm_config", "ipex_config")


def read_accelerate(request: ParsedCommand, words: list[str]) -> list[str]:
    if words[:1] != ["launch"]:
        raise NbdistError("Of accelerate's commands, nbdist runs only `accelerate launch`.")
    return read_accelerate_launch(request, words[1:])


def read_accelerate_launch(request: ParsedCommand, words: list[str]) -> list[str]:
    request.start_with("accelerate")
    flags, rest = ACCELERATE.read(words)
    path = _config_path(request, flags)
    config: dict[str, Any] = {}
    settings: Settings = {}
    if path:
        config = read_config(path)
        settings = _file_settings(request, config, path)
    settings = settings | _flag_settings(flags)
    mode = _mode(settings, path)
    _read_layout(request, settings, mode)
    chosen = "distributed_type" in settings or any(map(settings.get, _MODE_FLAGS))
    request.plain_if_alone = mode in ("NO", "MULTI_CPU") or not chosen
    settings.setdefault("num_cpu_threads_per_process", _threads(request))
    from_file = list(config.get("deepspeed_config") or ())
    if config.get("mixed_precision") is not None and "mixed_precision" not in flags.values:
        from_file.append("mixed_precision")
    request.env |= variables(mode, settings, from_file, request.environment)
    for name, reason in _reasons(mode).items():
        if settings.get(name) not in (None, "0"):
            request.not_honoured(flags.written.get(name, f"{name} in {path}"), reason)
    return program_words(settings.get("module"), settings.get("no_python"), rest)


def _reasons(mode: str) -> dict[str, str]:
    """Why a setting would have no effect."""
    return _NOT_HONOURED | {
        name: f"accelerate reads it only with --use_{needed.lower()}"
        for name, needed in MODE_NEEDED.items()
        if needed != mode
    }


def default_config(env: dict[str, str]) -> Path | None:
    home = env.get("HF_HOME", f"{env.get('XDG_CACHE_HOME', '~/.cache')}/huggingface")
    path = Path(os.path.expanduser(home), "accelerate", "default_config.yaml")  # noqa: PTH111
    return path if os.path.isfile(path) else None  # noqa: PTH113


def _config_path(request: ParsedCommand, flags: Flags) -> str | None:
    if "config_file" in flags.values:
        return flags.take("config_file") or "."
    default = default_config(request.environment)
    if default is None or "cpu" in flags.values:
        return None
    request.notices.append(f"The settings of accelerate come from {default}.")
    return str(default)


def _flag_settings(flags: Flags) -> Settings:
    settings: Settings = {
        name: True if name in _SWITCHES else value for name, value in flags.values.items()
    }
    chosen = [flags.written[name] for name in ("cpu", *_MODE_FLAGS) if name in settings]
    if len(chosen) > 1:
        raise NbdistError(f"{' and '.join(chosen)} are mutually exclusive: keep only one.")
    return settings


def _file_settings(request: ParsedCommand, config: dict[str, Any], path: str) -> Settings:
    """The file's keys, under the names of the flags that they stand for."""
    flat = {key: value for key, value in config.items() if key not in _SECTIONS}
    for section, prefix in _SECTIONS.items():
        entries = config.get(section) or {}
        if not isinstance(entries, dict):
            raise NbdistError(f"{section} in {path} must hold indented `key: value` lines.")
        flat |= {prefix + str(key).removeprefix(prefix): value for key, value in entries.items()}
    known = {*ACCELERATE.valued, *_SWITCHES, *_FILE_KEYS}
    settings: Settings = {"use_parallelism_config": bool(config.get("parallelism_config"))}
    for key, value in flat.items():
        if value is None or key.startswith(_IDLE_KEYS):
            continue
        if key in known:
            settings[key] = _plain(key, value, path)
        else:
            request.not_honoured(f"{key} in {path}", "nbdist knows no such setting")
    if settings.get("fp16"):
        settings.setdefault("mixed_precision", "fp16")
    return settings


def _plain(key: str, value: object, path: str) -> object:
    if value is False and key in ("distributed_type", "dynamo_backend", "mixed_precision"):
        return "NO"  # YAML reads a bare `no` as False
    if isinstance(value, list):
        items = value
    else:
        items = [value]
    if not all(isinstance(item, str | int | float) for item in items):
        raise NbdistError(f"{key} in {path} must be a plain value, such as a word or a number.")
    if key == "gpu_ids":
        return ",".join(map(str, items))
    return value


def _mode(settings: Settings, path: str | None) -> str:
    if path and "distributed_type" not in settings:
        raise NbdistError(f"{path} needs a distributed_type, such as MULTI_GPU or FSDP.")
    if (place := settings.get("compute_environment", "LOCAL_MACHINE")) != "LOCAL_MACHINE":
        raise NbdistError(f"{path} launches on {place}: set compute_environment to LOCAL_MACHINE.")
    flagged = (mode for flag, mode in _MODE_FLAGS.items() if settings.get(flag))
    mode = next(flagged, str(settings.get("distributed_type", "MULTI_GPU")))
    if mode not in _MODES:
        raise NbdistError(f"nbdist cannot launch accelerate's {mode}: use {', '.join(_MODES)}.")
    if settings.get("cpu"):
        return "MULTI_CPU"
    return mode


def _read_layout(request: ParsedCommand, settings: Settings, mode: str) -> None:
    def number(name: str, default: int, lowest: int) -> int:
        return whole_number(settings.get(name, default), f"accelerate's {name}", lowest)

    request.rendezvous = Rendezvous(
        machines=number("num_machines", 1, lowest=1),
        machine_rank=number("machine_rank", 0, lowest=0),
        address=str(settings.get("main_process_ip", "")) or None,
        backend=str(settings.get("rdzv_backend", "static")),
        settings=str(settings.get("rdzv_conf", "")),
    )
    request.port = port_number(settings.get("main_process_port"), "accelerate's main_process_port")
    if settings.get("num_processes", -1) != -1:
        request.nproc = max(1, number("num_processes", 1, lowest=1) // request.rendezvous.machines)
    elif mode == "NO":
        request.nproc = 1
    if mode == "MULTI_CPU" or (mode == "NO" and settings.get("use_cpu") is True):
        request.device = "cpu"
    if mode in ("NO", "MULTI_CPU") and (request.nproc or 1) > 1:
        request.notices.append(
            f"nbdist starts the {request.nproc} ranks that were asked for, where accelerate "
            "itself, with neither MPI nor a multi-GPU mode, starts one process."
        )


def _threads(request: ParsedCommand) -> object:
    if threads := request.environment.get("OMP_NUM_THREADS"):
        return threads
    cores = None
    if request.device == "cpu":
        cores = psutil.cpu_count(logical=False)
    return max(1, (cores or 1) // (request.nproc or 2))
