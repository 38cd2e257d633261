"""Runs the user's program as `__main__`, the way the interpreter itself would."""

import atexit
import builtins
import contextlib
import importlib.machinery
import os
import runpy
import sys
import threading
import types
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nbdist.protocol import user_code
from nbdist.protocol.program import FUNCTION_FILE, Program
from nbdist.rank.core.context import Context
from nbdist.rank.core.notebook_code import loads
from nbdist.rank.core.open_files import close_files

IDLE_PROGRAM = """\
import os

import torch
import torch.distributed as dist

rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
local_rank = int(os.environ["LOCAL_RANK"])
if {cuda}:
    device = torch.device("cuda", local_rank)
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
else:
    device = torch.device("cpu")
    dist.init_process_group("gloo")
"""


def search_path(program: Program) -> str:
    """What Python puts first in `sys.path` for this program."""
    if program.kind != "script":
        return str(Path.cwd())
    script = Path(program.target).resolve()
    return str(script if script.is_dir() else script.parent)


def run(context: Context, prepare: Callable[[types.CodeType], types.CodeType]) -> None:
    program, device, folder = context.plan.program, context.plan.device, context.assignment.folder
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__dict__.update(__builtins__=builtins, __annotations__={})
    sys.argv = [program.target, *program.args]
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path.insert(0, search_path(program))
    if program.kind == "idle":
        source = IDLE_PROGRAM.format(cuda=device == "cuda")
        exec(compile(source, "<nbdist idle>", "exec"), vars(main))
    elif program.kind == "function":
        function, args = loads(Path(folder, FUNCTION_FILE).read_bytes())
        # The notebook's classes belong to `__main__`, where pickle and `torch.save` look for them.
        vars(main).update(getattr(function, "__globals__", {}))
        context.notify("code_loaded")
        function(*args)
    elif program.kind == "module":
        _run_module(program.target)
    elif Path(program.target).is_dir():
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
    else:
        _run_file(os.path.abspath(program.target), main, prepare)  # noqa: PTH100


def _run_module(name: str) -> None:
    with contextlib.suppress(ImportError):  # runpy says it better, below
        user_code.claim(runpy._get_module_details(name)[1].origin)  # type: ignore[attr-defined]
    runpy._run_module_as_main(name)  # type: ignore[attr-defined]


def _run_file(
    path: str, main: types.ModuleType, prepare: Callable[[types.CodeType], types.CodeType]
) -> None:
    user_code.claim(path)
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    main.__dict__.update(__file__=path, __cached__=None, __loader__=loader)
    exec(prepare(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True)), vars(main))


def run_exit_handlers(own_folder: str) -> None:
    """Do what the interpreter would do at exit, since the rank stays alive until it is killed."""
    if threading.current_thread() is threading.main_thread():  # another would wait for that one
        threading._shutdown()  # type: ignore[attr-defined]
    finalizers: Any = weakref.finalize
    for finalizer, entry in list(finalizers._registry.items()):
        if getattr(entry.func, "__module__", None) == "torch.library":
            finalizer.atexit = False  # it would unregister operators, ours among them
    atexit._run_exitfuncs()
    close_files(own_folder)
    # Cells may still want finalizers and threads.
    finalizers._shutdown = False
    threading._SHUTTING_DOWN = False  # type: ignore[attr-defined]
    if pools := sys.modules.get("concurrent.futures.thread"):
        pools._shutdown = False  # type: ignore[attr-defined]
