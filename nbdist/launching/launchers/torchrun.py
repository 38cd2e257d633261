"""The lines of torchrun and of its forerunner, torch.distributed.launch."""

import os
import re
import uuid
from dataclasses import replace

from nbdist.errors import NbdistError
from nbdist.launching.flags import Flags, Grammar, port_number, whole_number
from nbdist.launching.parsed_command import ParsedCommand
from nbdist.launching.spec import Rendezvous

OWN_OUTPUT = "nbdist keeps each rank's output itself"
OWN_WATCH = "nbdist starts and watches the ranks itself"
NO_RESTARTS = "nbdist keeps failed ranks for you to inspect"
_NOT_HONOURED = {
    "duplicate_stderr_filters": OWN_OUTPUT,
    "duplicate_stdout_filters": OWN_OUTPUT,
    "event_log_handler": OWN_OUTPUT,
    "local_addr": "a local run listens on loopback",
    "local_ranks_filter": OWN_OUTPUT,
    "log_dir": OWN_OUTPUT,
    "log_line_prefix_template": OWN_OUTPUT,
    "logs_specs": OWN_OUTPUT,
    "max_restarts": NO_RESTARTS,
    "monitor_interval": OWN_WATCH,
    "numa_binding": "the ranks may run on any core",
    "print_completion": "it is for a shell, and starts no run",
    "redirects": OWN_OUTPUT,
    "signals_to_handle": OWN_WATCH,
    "start_method": OWN_WATCH,
    "tee": OWN_OUTPUT,
}
_HONOURED = (
    *("nnodes", "node_rank", "nproc_per_node", "master_addr", "master_port", "role"),
    *("rdzv_backend", "rdzv_conf", "rdzv_endpoint", "rdzv_id", "shutdown_timeout"),
)
TORCHRUN = Grammar(
    "torchrun",
    valued=(*_HONOURED, *_NOT_HONOURED),
    switches=("module", "no_python", "run_path", "standalone", "virtual_local_rank"),
    aliases={"-m": "module", "-r": "redirects", "-t": "tee"},
    abbreviations=True,
)
_LEGACY = replace(
    TORCHRUN, launcher="torch.distributed.launch", switches=(*TORCHRUN.switches, "use_env")
)


def read_torchrun(request: ParsedCommand, words: list[str]) -> list[str]:
    request.start_with("torchrun")
    return _apply(request, *TORCHRUN.read(words))


def read_legacy_launch(request: ParsedCommand, words: list[str]) -> list[str]:
    request.start_with("torch.distributed.launch")
    flags, rest = _LEGACY.read(words)
    if not flags.take("use_env"):
        request.local_rank_flag = "--local-rank"
    return _apply(request, flags, rest)


def program_words(module: object, no_python: object, rest: list[str]) -> list[str]:
    if module and no_python:
        raise NbdistError("--module and --no-python are mutually exclusive: keep only one.")
    return ["-m", *rest] if module else rest


def _apply(request: ParsedCommand, flags: Flags, rest: list[str]) -> list[str]:
    _add_variables(flags, request.environment)
    _read_count(request, flags)
    _read_rendezvous(request, flags)
    _read_grace(request, flags)
    if role := flags.take("role"):
        request.env["ROLE_NAME"] = role
    request.python = request.environment.get("PYTHON_EXEC") or request.python
    if flags.take("virtual_local_rank"):
        request.not_honoured(flags.written["virtual_local_rank"], "each rank sees every GPU")
    for name, reason in _NOT_HONOURED.items():
        if flags.take(name) not in (None, "0"):  # 0 is torchrun's "off"
            request.not_honoured(flags.written[name], reason)
    return program_words(flags.take("module"), flags.take("no_python"), rest)


def _add_variables(flags: Flags, env: dict[str, str]) -> None:
    """torchrun takes each flag's default from a variable such as PET_NPROC_PER_NODE."""
    for name in TORCHRUN.valued:
        variable = f"PET_{name.upper()}"
        if variable in env and name not in flags.values:
            flags.values[name], flags.written[name] = env[variable], variable


def _read_count(request: ParsedCommand, flags: Flags) -> None:
    count = flags.take("nproc_per_node")
    if count is None:
        request.nproc = 1
    elif count == "cpu":
        request.nproc = os.cpu_count()
    elif count == "gpu":
        request.device = "cuda"
    elif count != "auto":
        request.nproc = whole_number(count, flags.written["nproc_per_node"], lowest=1)


def _read_grace(request: ParsedCommand, flags: Flags) -> None:
    variable = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
    if seconds := flags.take("shutdown_timeout"):
        request.grace = whole_number(seconds, flags.written["shutdown_timeout"])
    elif seconds := request.environment.get(variable):
        request.grace = whole_number(seconds, variable)


def _read_rendezvous(request: ParsedCommand, flags: Flags) -> None:
    fewest, _, most = (flags.take("nnodes") or "1").partition(":")
    if most not in ("", fewest):
        request.not_honoured(f"--nnodes {fewest}:{most}", "no machine can join later")
    rendezvous = Rendezvous(
        machines=whole_number(fewest, "--nnodes", lowest=1),
        machine_rank=flags.take_number("node_rank") or 0,
        address=flags.take("master_addr"),
        backend=flags.take("rdzv_backend") or "static",
        run_id=flags.take("rdzv_id") or "none",
        settings=flags.take("rdzv_conf") or "",
    )
    request.port = port_number(flags.take("master_port"), "--master-port")
    if endpoint := flags.take("rdzv_endpoint"):
        address, port = _split_endpoint(endpoint)
        rendezvous = replace(rendezvous, address=address)
        request.port = port or request.port
    if flags.take("standalone"):
        rendezvous = replace(rendezvous, address=None, backend="c10d", run_id=str(uuid.uuid4()))
        if request.port:
            request.not_honoured(f"Port {request.port}", "--standalone picks a free one")
            request.port = None
    request.rendezvous = rendezvous


def _split_endpoint(endpoint: str) -> tuple[str, int | None]:
    match = re.fullmatch(r"(?:\[([^\]]+)\]|([^:]+))(?::(.*))?", endpoint.strip())
    if not match:
        raise NbdistError(f"--rdzv-endpoint takes HOST or HOST:PORT, not {endpoint!r}.")
    return match[1] or match[2], port_number(match[3], "The port of --rdzv-endpoint")
