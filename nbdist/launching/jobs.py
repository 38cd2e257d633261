"""Jobs: commands that are run as they are, because they start their ranks themselves."""

import ast
import contextlib
import os
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from nbdist.launching.environment import ON_THE_CPU, inherited_environment
from nbdist.launching.spec import LaunchSpec, Stamps
from nbdist.machine.imports import always_run
from nbdist.machine.parsing import parse_python
from nbdist.protocol.jobs import HOOK_VARIABLE
from nbdist.protocol.program import Program

_MAKEFILES = ("GNUmakefile", "makefile", "Makefile")
_SPAWN = re.compile(r"(?:[\w.]*(?:mp|multiprocessing)\.)?(?:spawn|start_processes)")
_RANK_VARIABLES = ("RANK", "LOCAL_RANK")
_LAUNCHERS = ("torchrun", "torch.distributed.run", "accelerate launch")


def as_job(spec: LaunchSpec) -> LaunchSpec:
    """Before it has any rank."""
    return replace(spec, is_job=True, nproc=0, master_port=None)


def whole_job(spec: LaunchSpec) -> LaunchSpec:
    """The job that a launch came from, if any, with the options that the launch has by now."""
    if spec.job is None:
        return spec
    return replace(spec.job, options=spec.options, env=spec.job.env | spec.options.env)


def job_environment(spec: LaunchSpec) -> dict[str, str]:
    env = inherited_environment(spec)
    # A kernel's environment is often not on its PATH, and `torchrun` should be the notebook's own.
    own_programs, path = str(Path(sys.executable).parent), env.get("PATH", os.defpath)
    if own_programs not in path.split(os.pathsep):
        env["PATH"] = f"{own_programs}{os.pathsep}{path}"
    env.setdefault("PYTHONUNBUFFERED", "1")
    if spec.options.device == "cpu":
        env |= ON_THE_CPU
    return env | {"PWD": spec.cwd} | spec.env | spec.run_env


def without_hook(environment: Mapping[str, str]) -> dict[str, str]:
    """A job's variables as they would be without nbdist."""
    env = dict(environment)
    folder = os.path.dirname(env.pop(HOOK_VARIABLE))  # noqa: PTH120
    path = [entry for entry in env.pop("PYTHONPATH", "").split(os.pathsep) if entry != folder]
    if any(path):
        env["PYTHONPATH"] = os.pathsep.join(path)
    return env


def job_files(spec: LaunchSpec) -> Stamps:
    """The files that the command names, which may be what it runs."""
    words = [spec.program.target, *spec.program.args]
    if Path(spec.program.target).name == "make":
        words += _MAKEFILES
    return stamps_of(str(Path(spec.cwd, word)) for word in words)


def stamps_of(paths: Iterable[str]) -> Stamps:
    stamps = {}
    for path in map(Path, paths):
        with contextlib.suppress(OSError, ValueError):
            if path.is_file():
                stamps[str(path)] = (path.stat().st_mtime_ns, path.stat().st_size)
    return stamps


def changed_file(stamps: Stamps) -> str | None:
    """One that is gone was a temporary file."""
    now = stamps_of(stamps)
    return next((path for path in now if now[path] != stamps[path]), None)


def starts_own_ranks(program: Program) -> bool:
    """Whether its source shows that it does so always. Otherwise that is found out as it runs."""
    try:
        if program.kind == "cell":
            tree = parse_python(program.target)
        else:
            tree = parse_python(Path(program.target).read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return False
    nodes = list(ast.walk(tree))
    if any(map(_reads_its_rank, nodes)):  # so it can also be one of a launcher's ranks
        return False
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    if any(map(_spawns, always_run(tree, is_script=True))):
        return True
    if any(map(_runs_a_launcher, calls)):
        return True
    gives_rank = any(
        _name_of(call) == "init_process_group" and "rank" in (word.arg for word in call.keywords)
        for call in calls
    )
    return gives_rank and any(_name_of(call) == "Process" for call in calls)


def _name_of(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def _reads_its_rank(node: ast.AST) -> bool:
    match node:
        case ast.Subscript(slice=ast.Constant(name), ctx=ast.Load()):
            return name in _RANK_VARIABLES
        case ast.Call(args=[ast.Constant(name), *_]) if _name_of(node) in ("get", "getenv"):
            return name in _RANK_VARIABLES
        case ast.Compare(ast.Constant(name), [ast.In() | ast.NotIn()]):
            return name in _RANK_VARIABLES
    return False


def _spawns(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(ast.Call(function)) | ast.Assign(value=ast.Call(function)):
            return _SPAWN.fullmatch(ast.unparse(function)) is not None
    return False


def _runs_a_launcher(call: ast.Call) -> bool:
    if _name_of(call) == "notebook_launcher":
        return True
    runs = _name_of(call) in ("system", "run", "call", "check_call", "Popen")
    return runs and any(launcher in ast.unparse(call) for launcher in _LAUNCHERS)
