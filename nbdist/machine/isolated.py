"""Put a question to a fresh process, which may hang or crash without harming this one."""

import contextlib
import signal
import subprocess
from collections.abc import Mapping
from typing import TypeVar

import msgspec

Answer = TypeVar("Answer")

# The working directory goes last, or a tokenize.py in it would pass for a broken driver.
_CALL = """
import sys
sys.path.append(sys.path.pop(0))
import importlib, msgspec
module, function = sys.argv[1].split(".")
answer = getattr(importlib.import_module("nbdist.machine." + module), function)(*sys.argv[2:])
print("\\n" + msgspec.json.encode(answer).decode())
"""


class NoAnswer(Exception):
    """The message completes a sentence about the thing that was asked: "NVML ..."."""


def ask_fresh_process(
    python: str,
    env: Mapping[str, str],
    function: str,
    answer: type[Answer],
    time_limit: float,
    *arguments: str,
) -> Answer:
    """Call a function of this package, named as `module.function`, and return its result."""
    command = [python, "-c", _CALL, function, *arguments]
    pipe = subprocess.PIPE
    process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe)
    try:
        output, errors = process.communicate(timeout=time_limit)
    except subprocess.TimeoutExpired:
        raise NoAnswer(f"gives no answer in {time_limit:g} s") from None
    finally:
        _abandon(process)
    try:
        return msgspec.json.decode(output.strip().rpartition(b"\n")[2], type=answer)
    except (msgspec.DecodeError, UnicodeError):
        if process.returncode < 0:
            raise NoAnswer(f"crashes ({signal.strsignal(-process.returncode)})") from None
        last_line = errors.decode(errors="replace").strip().rpartition("\n")[2]
        raise NoAnswer(f"fails with {last_line or f'status {process.returncode}'}") from None


def _abandon(process: "subprocess.Popen[bytes]") -> None:
    """Unlike `subprocess.run`, do not wait for good: stuck in a driver, it outlives SIGKILL."""
    process.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(timeout=1)
    for stream in filter(None, (process.stdout, process.stderr)):
        stream.close()
