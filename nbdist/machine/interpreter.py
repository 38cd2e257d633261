"""What an interpreter has installed, learned without importing any of it."""

import ast
import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbdist.errors import NbdistError
from nbdist.machine.parsing import parse_python

_TIME_LIMIT = 60
# It runs in any Python 3, whether or not nbdist is installed there.
_PROBE = """
import sys
from importlib.util import find_spec
found = {}
for name in sys.argv[1:]:
    spec = find_spec(name)
    if spec:
        found[name] = list(spec.submodule_search_locations or [spec.origin or ""])[0]
print("\\n" + ascii((found, sys.path)))
"""


@dataclass(frozen=True)
class Interpreter:
    path: str
    packages: dict[str, str]  # where each of those asked for is, if it is installed
    search_path: list[str]


@dataclass(frozen=True)
class TorchBuild:
    version: str
    cuda: str | None = None
    hip: str | None = None


def inspect_interpreter(python: str, env: Mapping[str, str], *names: str) -> Interpreter:
    """Ask a fresh process, since only that sees the ranks' own PYTHONPATH and site hooks."""
    command = [python, "-c", _PROBE, "nbdist", "torch", *names]
    try:
        done = subprocess.run(
            command, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIME_LIMIT
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        if isinstance(error, OSError):
            reason = error.strerror
        else:
            reason = "it does not answer"
        raise NbdistError(f"{python} cannot be run ({reason}): check its path.") from None
    try:
        answer: Any = parse_python(done.stdout.splitlines()[-1]).body[0]
        packages, search_path = ast.literal_eval(answer.value)
    except (AttributeError, IndexError, SyntaxError, TypeError, ValueError):
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "no output"
        raise NbdistError(f"{python} does not start as Python 3 ({said}): check it.") from None
    return Interpreter(python, packages, search_path)


def can_import(python: str, env: Mapping[str, str], module: str) -> bool:
    command = [python, "-c", f"import {module}"]
    return subprocess.run(command, env=env, capture_output=True, check=False).returncode == 0


def torch_build(interpreter: Interpreter) -> TorchBuild:
    """Read torch/version.py as text: importing torch takes seconds."""
    try:
        text = Path(interpreter.packages["torch"], "version.py").read_text(errors="replace")
    except OSError:
        raise NbdistError(
            f"{interpreter.packages['torch']} is not a working torch: rename it if it is yours, "
            "else reinstall torch."
        ) from None
    values = dict(re.findall(r"""^(\w+)[^=\n]*= *['"]([^'"]+)""", text, re.MULTILINE))
    return TorchBuild(values.get("__version__", "unknown"), values.get("cuda"), values.get("hip"))
