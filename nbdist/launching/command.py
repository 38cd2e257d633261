"""Peel a command from the left: variables, interpreter, launcher, and at last the program."""

import os
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from nbdist.errors import NbdistError
from nbdist.launching.launchers.accelerate import read_accelerate, read_accelerate_launch
from nbdist.launching.launchers.deepspeed import read_deepspeed
from nbdist.launching.launchers.torchrun import read_legacy_launch, read_torchrun
from nbdist.launching.launchers.trainers import read_llamafactory, read_trl
from nbdist.launching.parsed_command import ParsedCommand
from nbdist.launching.shell_words import ASSIGNMENT
from nbdist.protocol.program import Program

# A reader notes what its part of the line asks for, and returns the words that remain.
Reader = Callable[[ParsedCommand, list[str]], list[str]]

_COMMANDS: dict[str, Reader] = {
    "accelerate": read_accelerate,
    "accelerate-launch": read_accelerate_launch,
    "deepspeed": read_deepspeed,
    "llamafactory-cli": read_llamafactory,
    "torchrun": read_torchrun,
    "trl": read_trl,
}
_MODULES: dict[str, Reader] = {
    "accelerate.commands.accelerate_cli": read_accelerate,
    "accelerate.commands.launch": read_accelerate_launch,
    "deepspeed.launcher.runner": read_deepspeed,
    "torch.distributed.run": read_torchrun,
    "torch.distributed.launch": read_legacy_launch,
}
_HARMLESS_PREFIXES = ("env", "exec", "export", "nohup", "time")
# These may be written in Python, and start the real command.
_WRAPPERS = ("conda", "mamba", "poetry", "pipenv", "pdm", "hatch", "horovodrun", "tune")
_PYTHON = re.compile(r"python[0-9.]*t?")
_PYTHON_SWITCHES = re.compile(r"-[bBEIOPqRsuv]+")


class NotPython(NbdistError):
    """The command has to be run as it is."""


def read_command(request: ParsedCommand, words: list[str]) -> Program:
    """Fill in the request, and return what the ranks run."""
    while words:
        first, *rest = words
        if assignment := ASSIGNMENT.fullmatch(first):
            request.env[assignment[1]] = assignment[2]
            words = rest
        elif first in _HARMLESS_PREFIXES and rest:
            if rest[0].startswith("-") and rest[0] != "-m":
                raise NotPython(f"nbdist does not read the flags of {first}.")
            words = rest
        elif first == "-m" and rest and rest[0] in _MODULES:
            words = _MODULES[rest[0]](request, rest[1:])
        elif first == "-m":
            return _module(rest)
        elif _PYTHON.fullmatch(Path(first).name):
            words = _read_python(request, first, rest)
        elif reader := _COMMANDS.get(Path(first).name):
            _adopt_interpreter(request, first)
            words = reader(request, rest)
        else:
            return Program("script", _find_script(request, first), tuple(rest))
    return Program("idle")


def _module(words: list[str]) -> Program:
    if not words or not all(re.fullmatch(r"\w[\w-]*", part) for part in words[0].split(".")):
        raise NbdistError("-m needs a module's name after it, as in -m package.train.")
    return Program("module", words[0], tuple(words[1:]))


def _read_python(request: ParsedCommand, python: str, words: list[str]) -> list[str]:
    # A bare `python` means the notebook's own, which is often not the first on PATH.
    if python not in ("python", "python3"):
        request.python = _which(request, python)
        if request.python is None:
            raise NbdistError(f"There is no interpreter {python}: check its path.")
    while words and words[0].startswith("-") and words[0] != "-m":
        flag, *words = words
        if joined := re.fullmatch(r"(-[bBEIOPqRsuv]+)m|-m(.+)", flag):
            if joined[1]:
                words = [joined[1], "-m", *words]
            else:
                words = ["-m", joined[2], *words]
        elif flag in ("-W", "-X") and words:
            request.python_flags.append(flag + words.pop(0))
        elif _PYTHON_SWITCHES.fullmatch(flag) or re.fullmatch("-[WX].+", flag):
            request.python_flags.append(flag)
        else:
            raise NbdistError(
                f"nbdist does not support python's {flag}: use a script or -m MODULE."
            )
    return words


def _adopt_interpreter(request: ParsedCommand, command: str) -> None:
    """`/envs/x/bin/torchrun` runs the script with that environment's interpreter."""
    if os.sep not in command:
        return
    if (path := _which(request, command)) is None:
        raise NbdistError(f"There is no program {command}: check its path.")
    request.python = _interpreter_of(path) or request.python


def _find_script(request: ParsedCommand, name: str) -> str:
    if name == "sbatch":
        raise NbdistError("sbatch only queues a job: use bash to run its script on this machine.")
    if name == "nbdist":
        raise NbdistError("The command begins with nbdist: give only the job's own command.")
    if name.startswith("-"):
        raise NbdistError(f"The command begins with {name}: put the script before its flags.")
    if name.endswith(".ipynb"):
        raise NbdistError(f"{name} is a notebook: put its code in a %%dist_launch cell.")
    exists = os.path.isfile(name) or os.path.isfile(Path(name, "__main__.py"))  # noqa: PTH113
    path = name if exists else _which(request, name)
    if path is None:
        raise NbdistError(f"There is no script {name!r} in {Path.cwd()}: check the path.")
    if name.endswith((".yaml", ".yml", ".json")):
        raise NbdistError(f"{name} is not a program: put the script that reads it first.")
    if Path(path).is_file() and (Path(name).name in _WRAPPERS or not _is_python(path)):
        if request.launcher is None and (request.python or request.python_flags):
            raise NbdistError(f"{name} is not a Python program: leave out the interpreter.")
        raise NotPython(f"{name} is not a Python program.")
    if not path.endswith(".py") and Path(path).is_file():
        request.python = request.python or _interpreter_of(path)
    return path


def _which(request: ParsedCommand, name: str) -> str | None:
    """Look beside the interpreter first: a kernel's environment is often not on its PATH."""
    beside = Path(request.python or sys.executable).parent
    found = shutil.which(name, path=f"{beside}{os.pathsep}{request.environment.get('PATH', '')}")
    return found and str(Path(found).absolute())


def _head(path: str) -> str:
    try:
        with Path(path).open("rb") as file:
            return file.read(1024).decode(errors="replace")
    except OSError as error:
        raise NbdistError(f"{path} cannot be read: {error.strerror}.") from None


def _is_python(path: str) -> bool:
    head = _head(path)
    if path.endswith((".py", ".pyc", ".pyz")):
        return True
    if head.startswith("#!"):
        return "python" in head.partition("\n")[0] or _interpreter_of(path) is not None
    return "\0" not in head and not path.endswith((".sh", ".bash", ".slurm", ".sbatch"))


def _interpreter_of(script: str) -> str | None:
    """The interpreter in a console script's `#!` line, or in pip's form for long paths."""
    pattern = r"""#!(?:/bin/sh\n'''exec' ["']?| *)(/[^\n"']*?/python[0-9.]*)(?:["'\s]|$)"""
    match = re.match(pattern, _head(script))
    return match and match[1]


def as_it_is(words: list[str]) -> tuple[dict[str, str], Program]:
    """The leading variables, and the rest as a program."""
    env, rest = {}, list(words)
    while rest[0] in ("export", "exec", "time") or ASSIGNMENT.fullmatch(rest[0]):
        if assignment := ASSIGNMENT.fullmatch(rest.pop(0)):
            env[assignment[1]] = assignment[2]
    if Path(rest[0]).is_file():
        runs_itself = os.access(rest[0], os.X_OK) and _head(rest[0]).startswith(("#!", "\x7fELF"))
        if not runs_itself:
            rest.insert(0, "bash")
        elif re.match(r"#!.*\r\n", _head(rest[0])):
            raise NbdistError(f"{rest[0]} has Windows line endings: convert it with `dos2unix`.")
        elif os.sep not in rest[0]:
            rest[0] = f"./{rest[0]}"
    return env, Program("command", rest[0], tuple(rest[1:]))
