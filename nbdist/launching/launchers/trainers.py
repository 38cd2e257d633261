"""Console scripts that start a launcher of their own.

Run as they are, they would start a whole job inside each rank. The ranks run the script that
they would hand to that launcher instead.
"""

import os
import sys
from pathlib import Path

from nbdist.errors import NbdistError
from nbdist.launching.config_file import read_config
from nbdist.launching.flags import flag_name, whole_number
from nbdist.launching.launchers.accelerate import ACCELERATE, default_config, read_accelerate_launch
from nbdist.launching.launchers.torchrun import TORCHRUN, read_torchrun
from nbdist.launching.parsed_command import ParsedCommand
from nbdist.launching.spec import Rendezvous
from nbdist.machine.interpreter import inspect_interpreter

_SWITCHES = {*TORCHRUN.switches, *ACCELERATE.switches}
# trl offers each flag to its script first, and TrainingArguments has these too.
_SCRIPT_FLAGS = {
    *("debug", "gradient_accumulation_steps"),
    *("fsdp_min_num_params", "fsdp_transformer_layer_cls_to_wrap"),
}
_LAUNCH_FLAGS = {*TORCHRUN.valued, *ACCELERATE.valued, *_SWITCHES, "accelerate_config"}
_LAUNCH_FLAGS -= _SCRIPT_FLAGS


def read_trl(request: ParsedCommand, words: list[str]) -> list[str]:
    package = _package(request, "trl")
    script_name = ""
    if words:
        script_name = words[0]
    script = package / "scripts" / f"{script_name}.py"
    if not os.path.isfile(script):  # noqa: PTH113
        raise NbdistError("trl needs the name of a training script after it, as in `trl sft`.")
    given, args = _separate(words[1:])
    if request.launcher and not given:
        return [str(script), *args]
    launch = _from_config(args) | given
    if name := launch.pop("accelerate_config", None):
        bundled = package / "accelerate_configs" / f"{name}.yaml"
        if os.path.isfile(bundled):  # noqa: PTH113
            launch["config_file"] = str(bundled)
        else:
            launch["config_file"] = name
    return _launch(request, launch, [str(script), *args])


def read_llamafactory(request: ParsedCommand, words: list[str]) -> list[str]:
    if words[:1] != ["train"]:
        raise NbdistError("Of LLaMA-Factory's commands, nbdist runs only `llamafactory-cli train`.")
    env = request.environment
    if request.launcher is None:
        machines = whole_number(env.get("NNODES", 1), "NNODES", lowest=1)
        request.rendezvous = Rendezvous(
            machines, whole_number(env.get("NODE_RANK", 0), "NODE_RANK")
        )
        if count := env.get("NPROC_PER_NODE"):
            request.nproc = whole_number(count, "NPROC_PER_NODE", lowest=1)
    return [str(_package(request, "llamafactory") / "launcher.py"), *words[1:]]


def _package(request: ParsedCommand, name: str) -> Path:
    python = request.python or sys.executable
    found = inspect_interpreter(python, request.environment, name).packages.get(name)
    if found is None:
        raise NbdistError(f"{name} is not installed for {python}: install it there.")
    return Path(found)


def _separate(words: list[str]) -> tuple[dict[str, str], list[str]]:
    """The launcher's flags and the script's arguments, which trl takes in any order."""
    launch, args, rest = {}, [], list(words)
    while rest:
        word = rest.pop(0)
        name, (_, equals, value) = flag_name(word), word.partition("=")
        if name not in _LAUNCH_FLAGS:
            args.append(word)
        elif name in _SWITCHES or equals:
            launch[name] = value
        elif rest:
            launch[name] = rest.pop(0)
        else:
            raise NbdistError(f"trl's {word} needs a value after it.")
    return launch, args


def _from_config(args: list[str]) -> dict[str, str]:
    """The launcher's settings may stand among the script's in the file of `--config`."""
    if "--config" in args[:-1]:
        config = read_config(args[args.index("--config") + 1])
    else:
        config = {}
    return {
        key: str(value)
        for key, value in config.items()
        if key in _LAUNCH_FLAGS and isinstance(value, str | int) and value is not False
    }


def _launch(request: ParsedCommand, launch: dict[str, str], program: list[str]) -> list[str]:
    for_torchrun = set(launch) <= {*TORCHRUN.valued, *TORCHRUN.switches}
    if for_torchrun and (launch or not default_config(request.environment)):
        launch, read = {"nproc_per_node": "auto"} | launch, read_torchrun
    else:
        read = read_accelerate_launch
    flags = [f"--{name}" if name in _SWITCHES else f"--{name}={launch[name]}" for name in launch]
    return read(request, [*flags, *program])
