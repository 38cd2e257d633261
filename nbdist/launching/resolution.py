"""Decide everything about a launch, and refuse a wrong one before anything starts."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nbdist.errors import NbdistError
from nbdist.launching.command import NotPython, as_it_is, read_command
from nbdist.launching.devices import Hardware, choose_device, refusals, survey
from nbdist.launching.environment import LOOPBACK, RANK_VARIABLES
from nbdist.launching.flags import port_number
from nbdist.launching.jobs import as_job, starts_own_ranks, whole_job
from nbdist.launching.launchers.accelerate_variables import workarounds
from nbdist.launching.multinode import remote_launch
from nbdist.launching.parsed_command import ParsedCommand
from nbdist.launching.sharing import default_ranks, may_share, sharing
from nbdist.launching.shell_lines import needs_shell, without_prompt
from nbdist.launching.shell_words import split_line
from nbdist.launching.spec import LaunchOptions, LaunchRefused, LaunchSpec
from nbdist.launching.validation import check_count, check_options, check_text
from nbdist.machine.interpreter import Interpreter, can_import, inspect_interpreter
from nbdist.machine.lending import RANK_PACKAGES, lent_folder
from nbdist.protocol.devices import DeviceKind
from nbdist.protocol.program import Program

DEFAULT_CPU_RANKS = 2
_SHARDING = {"FSDP": "ACCELERATE_USE_FSDP", "DeepSpeed": "ACCELERATE_USE_DEEPSPEED"}
_LAYOUT_OPTIONS = ("nproc", "device", "nnodes", "listen", "engine", "srun", "share_gpu")
_NO_RENDEZVOUS = "the ranks of one machine need no rendezvous"


def resolve(
    command: str | Sequence[str], options: LaunchOptions, *, cell: str | None = None
) -> LaunchSpec:
    """The launch that a command asks for. With `cell`, that text is the script."""
    spec, hardware = draft(command, options, cell=cell, here=False)
    if spec.is_job:
        return as_job(spec)
    if spec.remote is None and (reasons := refusals(spec, hardware)):
        raise LaunchRefused(reasons[0])
    return spec


def draft(
    command: str | Sequence[str],
    options: LaunchOptions,
    *,
    cell: str | None = None,
    here: bool = True,
) -> tuple[LaunchSpec, Hardware]:
    """As `resolve`, but without asking whether it can run. `here` takes this machine's share."""
    if os.name != "posix":
        raise NbdistError("nbdist does not run on native Windows: use it inside WSL.")
    check_options(options)
    words = _words(command)
    request = ParsedCommand(env=dict(options.env))
    try:
        if cell is None:
            program = read_command(request, words)
        else:
            program = _read_cell(request, words, cell)
    except NotPython:
        env, program = as_it_is(words)
        request = ParsedCommand(env=env)
    _overrule(request, options)
    if here:
        remote = None
    else:
        remote = remote_launch(request, options)
    is_job = program.kind == "command"
    if is_job and remote is not None:
        raise NbdistError(
            "A command that is run as it is stays on this machine: for several, give nbdist the "
            "launcher's own line, or use nbdist attach on each."
        )
    if request.launcher is None and remote is None and not is_job:
        is_job = starts_own_ranks(program)
    if not is_job:
        _settle_rendezvous(request, local=remote is None)
    interpreter = _check_interpreter(request, program)
    no_gpus_here = request.device == "cpu" or remote is not None or (is_job and not here)
    hardware = survey(interpreter, request.environment, cpu_chosen=no_gpus_here)
    if remote is None:
        device, nproc = _fit_machine(request, hardware, share=may_share(request, options))
        if not is_job:
            check_count(nproc, options)
    else:  # a guess, until the nodes have joined
        if request.device == "cpu":
            device = "cpu"
        else:
            device = "cuda"
        nproc = remote.machines * (request.nproc or DEFAULT_CPU_RANKS)
        check_count(nproc, options, remote.machines)
    gpus_wanted: int | None = 0
    if (device, request.device) == ("cpu", "auto"):
        gpus_wanted = request.nproc
    spec = LaunchSpec(
        program=program,
        command=_as_typed(command, words),
        nproc=nproc,
        device=device,
        python=interpreter.path,
        cwd=str(Path.cwd()),
        options=options,
        launcher=request.launcher or "torchrun",
        python_flags=tuple(request.python_flags),
        env=request.env,
        master_port=request.port,
        rendezvous=request.rendezvous,
        local_rank_flag=request.local_rank_flag,
        plain_process=request.plain_if_alone and nproc == 1 and remote is None,
        grace=request.grace,
        gpus_wanted=gpus_wanted,
        notices=tuple(request.notices),
        remote=remote,
        names_launcher=request.launcher is not None,
        is_job=is_job,
    )
    if may_share(request, options) and not is_job:
        spec = sharing(spec, hardware.visible.count)
    return spec, hardware


def with_options(spec: LaunchSpec, given: LaunchOptions) -> LaunchSpec:
    """The launch, with the options that were given again in place of its own."""
    own, options = spec.options, merged_options(spec.options, given)
    if any(getattr(options, name) != getattr(own, name) for name in _LAYOUT_OPTIONS):
        cell = None
        if spec.program.kind == "cell":
            cell = spec.program.target
        again = resolve(whole_job(spec).command, options, cell=cell)
        if spec.call is None:
            return again
        return replace(again, program=spec.program, call=spec.call, pickled=spec.pickled)
    if not spec.is_job:
        check_count(spec.nproc, options, spec.machines)
    return replace(spec, options=options, env=spec.env | given.env)


def merged_options(own: LaunchOptions, given: LaunchOptions) -> LaunchOptions:
    check_options(given)
    defaults = vars(LaunchOptions())
    changes = {name: value for name, value in vars(given).items() if value != defaults[name]}
    changes["env"] = own.env | given.env
    if None not in given.memory_limits:  # a limit for every rank replaces those for single ones
        changes["memory_limits"] = own.memory_limits | given.memory_limits
    return replace(own, **changes)


def _fit_machine(
    request: ParsedCommand, hardware: Hardware, *, share: bool
) -> tuple[DeviceKind, int]:
    device = choose_device(request, hardware)
    if request.launcher == "accelerate":
        _fit_accelerate(request, device, hardware)
    gpus = 0
    if device == "cuda":
        gpus = hardware.visible.count
    return device, request.nproc or default_ranks(gpus, share=share) or DEFAULT_CPU_RANKS


def _words(command: str | Sequence[str] | None) -> list[str]:
    if isinstance(command, str):
        check_text(command)
        return _read_text(command)
    if isinstance(command, os.PathLike):
        command = [os.fspath(command)]
    if not isinstance(command, Sequence | None) or isinstance(command, bytes):
        raise NbdistError(f"The command must be a string or a list of words, not {command!r}.")
    words = [str(word) for word in command or ()]
    check_text(*words)
    # A whole line in quotes, as in: nbdist run "torchrun --nproc-per-node 2 train.py"
    if len(words) == 1 and " " in words[0] and not os.path.exists(words[0]):  # noqa: PTH110
        return _read_text(words[0])
    return words


def _read_text(text: str) -> list[str]:
    text = without_prompt(text)
    if not needs_shell(text):
        return split_line(text)
    script = re.match(r"\s*([\w./-]+\.py|-m \S+)\s", text)
    if script and not shutil.which(script[1]):
        raise NbdistError(
            f"bash runs this line, and cannot start {script[1]} by itself: put a launcher "
            "before it, such as `torchrun --nproc-per-node 2`."
        )
    return shell_command(text)


def shell_command(script: str, arguments: Sequence[str] = ()) -> list[str]:
    words = ["bash", "-c", script.replace("\r\n", "\n")]
    if arguments:
        words += ["bash", *arguments]
    return words


def _as_typed(command: object, words: list[str]) -> str:
    if isinstance(command, str) and words[:2] == ["bash", "-c"]:
        return without_prompt(command).strip()
    return shlex.join(words)


def _read_cell(request: ParsedCommand, words: list[str], cell: str) -> Program:
    """Variables may come before the cell's arguments, which begin at the first flag."""
    start = next((i for i, word in enumerate(words) if word.startswith("-")), len(words))
    if not all("=" in word for word in words[:start]):
        raise NbdistError(
            f"The cell is the script, so leave out `{shlex.join(words)}`, or use %dist_launch "
            "with one % to run that."
        )
    read_command(request, words[:start])
    args = words[start:]
    if args[:1] == ["--"]:
        args = args[1:]
    return Program("cell", cell, tuple(args))


def _overrule(request: ParsedCommand, options: LaunchOptions) -> None:
    """nbdist's own options win over the command's."""
    if options.nproc and request.nproc not in (None, options.nproc):
        request.notices.append(
            f"-n {options.nproc} replaces the command's own count of {request.nproc}."
        )
    request.nproc = options.nproc or request.nproc
    if options.device != "auto":
        request.device = options.device
    request.env |= options.env
    check_text(*request.env, *request.env.values())


def _settle_rendezvous(request: ParsedCommand, *, local: bool) -> None:
    rendezvous = request.rendezvous
    if rendezvous.machine_rank >= rendezvous.machines and rendezvous.backend == "static":
        raise NbdistError(
            f"This command is for machine {rendezvous.machine_rank} of a job with "
            f"{rendezvous.machines}: set its node rank below that."
        )
    # A launcher overwrites inherited values, so with one only those on the line count.
    if request.launcher:
        env = request.env
    else:
        env = request.environment
    request.port = request.port or port_number(env.get("MASTER_PORT") or None, "MASTER_PORT")
    address = rendezvous.address or env.get("MASTER_ADDR")
    request.rendezvous = replace(rendezvous, address=address)
    if local and address and address not in (LOOPBACK, "localhost"):
        request.not_honoured(f"The master address {address}", "a local run listens on loopback")
    if local and rendezvous.backend not in ("static", "c10d"):
        request.not_honoured(f"--rdzv-backend {rendezvous.backend}", _NO_RENDEZVOUS)
    if local and rendezvous.settings:
        request.not_honoured("--rdzv-conf", _NO_RENDEZVOUS)
    for name in RANK_VARIABLES:
        if name in request.env:
            request.not_honoured(name, "the launcher sets it for each rank")


def _check_interpreter(request: ParsedCommand, program: Program) -> Interpreter:
    package = None
    if program.kind == "module":
        package = program.target.partition(".")[0]
    python = request.python or sys.executable
    names = filter(None, [package, *RANK_PACKAGES])
    interpreter = inspect_interpreter(python, request.environment, *names)
    if program.kind == "command":  # its ranks may have another interpreter
        return interpreter
    if "torch" in interpreter.packages and not interpreter.packages.keys() >= set(RANK_PACKAGES):
        interpreter = _with_nbdist_lent(request, interpreter)
    for name in ("torch", "nbdist"):
        if name not in interpreter.packages:
            raise NbdistError(
                f"{name} is not installed for {python}: install it there with "
                f"`{python} -m pip install {name}`."
            )
    if package and not _has_module(interpreter, program.target):
        raise NbdistError(
            f"There is no module {program.target} in {Path.cwd()} or installed for {python}: "
            "check its name and PYTHONPATH."
        )
    return interpreter


def _with_nbdist_lent(request: ParsedCommand, interpreter: Interpreter) -> Interpreter:
    """Unchanged if that Python cannot load our packages."""
    try:
        folder = lent_folder([name for name in RANK_PACKAGES if name not in interpreter.packages])
    except OSError:
        return interpreter
    entries = filter(None, [request.environment.get("PYTHONPATH"), str(folder)])
    lent = {"PYTHONPATH": os.pathsep.join(entries)}
    if not can_import(interpreter.path, request.environment | lent, "nbdist.rank.main"):
        return interpreter
    request.env |= lent
    return replace(interpreter, packages=interpreter.packages | {"nbdist": str(folder / "nbdist")})


def _has_module(interpreter: Interpreter, name: str) -> bool:
    """Look at the files: finding a submodule properly would import its parents."""
    package, *parts = name.split(".")
    if package not in interpreter.packages:
        return False
    folder = Path(interpreter.packages[package])
    for part in parts:
        if not (folder / "__init__.py").exists():
            return folder.suffix != ".py"  # a namespace package may go on in another folder
        if not any(entry.name.partition(".")[0] == part for entry in folder.iterdir()):
            return False
        folder /= part
    return True


def _fit_accelerate(request: ParsedCommand, device: str, hardware: Hardware) -> None:
    if device == "cuda":
        inherited = request.environment
        needed = workarounds(hardware.inventory)
        request.env |= {name: inherited.get(name, value) for name, value in needed.items()}
        return
    for name, variable in _SHARDING.items():
        if request.env.get(variable) == "true":
            request.notices.append(
                f"accelerate runs no {name} on the CPU: it uses DDP, or stops at a setting that "
                f"needs a GPU. With --env {variable}=false it always uses DDP."
            )
