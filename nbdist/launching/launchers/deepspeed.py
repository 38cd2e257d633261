"""The line of DeepSpeed's own launcher."""

import os
import re

from nbdist.errors import NbdistError
from nbdist.launching.config_file import read_small_file
from nbdist.launching.flags import Flags, Grammar, port_number, whole_number
from nbdist.launching.launchers.torchrun import NO_RESTARTS, OWN_OUTPUT, OWN_WATCH, program_words
from nbdist.launching.parsed_command import ParsedCommand
from nbdist.launching.spec import Rendezvous
from nbdist.launching.validation import MOST_RANKS
from nbdist.machine.inventory import take_inventory

_ANY_CORE = "the ranks may run on any core"
_NOT_HONOURED_VALUED = {
    "autotuning": "the script runs once, as it is configured",
    "bind_core_list": _ANY_CORE,
    "enable_each_rank_log": OWN_OUTPUT,
    "launcher": OWN_WATCH,
    "launcher_args": OWN_WATCH,
    "log_level": OWN_OUTPUT,
    "max_elastic_nodes": NO_RESTARTS,
    "min_elastic_nodes": NO_RESTARTS,
    "ssh_port": OWN_WATCH,
    "venv_script": "start the line with that environment's bin/deepspeed instead",
}
_NOT_HONOURED_SWITCHES = {
    "bind_cores_to_rank": _ANY_CORE,
    "elastic_training": NO_RESTARTS,
    "force_multi": OWN_WATCH,
    "save_pid": OWN_WATCH,
}
_DEEPSPEED = Grammar(
    "deepspeed",
    valued=(
        *("exclude", "hostfile", "include", "master_addr", "master_port", "node_rank"),
        *("num_gpus", "num_nodes", *_NOT_HONOURED_VALUED),
    ),
    switches=(
        *("module", "no_local_rank", "no_python", "no_ssh", "no_ssh_check", "quiet"),
        *_NOT_HONOURED_SWITCHES,
    ),
    aliases={
        "-H": "hostfile",
        "-i": "include",
        "-e": "exclude",
        "-q": "quiet",
        "--num_accelerators": "num_gpus",
    },
    abbreviations=True,
)


def read_deepspeed(request: ParsedCommand, words: list[str]) -> list[str]:
    request.start_with("deepspeed")
    flags, rest = _DEEPSPEED.read(words)
    hosts = _hosts(request, flags.take("hostfile"))
    included = _selection(flags, "include")
    request.rendezvous = Rendezvous(
        machines=_count(flags, "num_nodes") or len(included or hosts) or 1,
        machine_rank=max(0, flags.take_number("node_rank", lowest=-1) or 0),
        address=flags.take("master_addr") or None,
    )
    request.port = port_number(flags.take("master_port"), "--master_port")
    if (gpus := _gpus(request, flags, included, hosts)) is not None:
        _confine(request, gpus)
    if not flags.take("no_local_rank"):
        request.local_rank_flag = "--local_rank"
    for name, reason in (_NOT_HONOURED_VALUED | _NOT_HONOURED_SWITCHES).items():
        if flags.take(name):
            request.not_honoured(flags.written[name], reason)
    return program_words(flags.take("module"), flags.take("no_python"), rest)


def _count(flags: Flags, name: str) -> int | None:
    value = flags.take(name)
    if value in (None, "-1"):
        return None
    return whole_number(value, flags.written[name], lowest=1)


def _hosts(request: ParsedCommand, hostfile: str | None) -> dict[str, int]:
    """Lines such as `worker-0 slots=4`."""
    if not hostfile:
        return {}
    if not os.path.isfile(hostfile):  # noqa: PTH113
        request.notices.append(
            f"The hostfile {hostfile} is not a file, so as under deepspeed itself, only this "
            "machine is used."
        )
        return {}
    text = read_small_file(hostfile).decode(errors="replace")
    found = re.findall(r"^\s*([^\s#]+)\s+slots=([0-9]{1,9})", text, re.MULTILINE)
    return {host: int(slots) for host, slots in found}


def _selection(flags: Flags, name: str) -> dict[str, list[int]]:
    """`worker-0@worker-1:0,2` gives each host's GPUs, or none where it names the whole host."""
    parts = (part.partition(":") for part in filter(None, (flags.take(name) or "").split("@")))
    return {
        host: [whole_number(slot, f"A GPU in --{name}") for slot in slots.split(",") if slot]
        for host, _, slots in parts
    }


def _gpus(
    request: ParsedCommand, flags: Flags, included: dict[str, list[int]], hosts: dict[str, int]
) -> list[int] | None:
    """The GPUs that the line picks on its first host, or None for all that are visible."""
    count, excluded = _count(flags, "num_gpus"), _selection(flags, "exclude")
    if sum(map(bool, (count, included, excluded))) > 1:
        raise NbdistError("deepspeed takes only one of --num_gpus, --include and --exclude.")
    count = count or next(iter(hosts.values()), None)
    if slots := next(iter(included.values()), None):
        return sorted(set(slots))
    if count is None and not excluded:
        return None
    present = range(min(count or len(take_inventory(request.environment).gpus), MOST_RANKS + 1))
    left_out = next(iter(excluded.values()), [])
    if not present:
        return None
    return [gpu for gpu in present if gpu not in left_out]


def _confine(request: ParsedCommand, gpus: list[int]) -> None:
    if not gpus:
        raise NbdistError("deepspeed's --exclude leaves no GPU: exclude fewer.")
    chosen = ",".join(map(str, gpus))
    before = request.environment.get("CUDA_VISIBLE_DEVICES", chosen)
    if before != chosen:
        request.notices.append(
            f"As under deepspeed itself, the line's choice of GPUs ({chosen}) replaces "
            f"CUDA_VISIBLE_DEVICES={before}."
        )
    request.env["CUDA_VISIBLE_DEVICES"] = chosen
    request.nproc = len(gpus)
