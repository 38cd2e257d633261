"""Runs py-spy. With `--nonblocking` it only reads memory: it never attaches, pauses or signals."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from nbdist.errors import NbdistError

RATE = 100  # samples a second
TIME_LIMIT = 20.0  # seconds beyond those that were asked for
ATTEMPTS = 3  # a stack that changes while it is read may not parse

_DENIED = re.compile(r"permission denied|not permitted", re.IGNORECASE)
_SAMPLED_THREAD = re.compile(r"thread \((\w+)\)")
_SAMPLED_FRAME = re.compile(r" \((.*):(\d+)\)$")

Sample = tuple[tuple[str, int], ...]  # files and lines, outermost first


class Local(msgspec.Struct, frozen=True):
    name: str
    repr: str | None = None


class SpiedFrame(msgspec.Struct):
    name: str
    filename: str
    line: int
    locals: list[Local] | None = None

    def __post_init__(self) -> None:
        self.name = self.name.rpartition(".")[2]  # newer releases put the class before it


class Thread(msgspec.Struct, frozen=True):
    thread_id: int
    frames: list[SpiedFrame]  # innermost first
    thread_name: str | None = None
    os_thread_id: int | None = None  # py-spy knows it from Python 3.11 on
    owns_gil: bool = False

    @property
    def label(self) -> str:
        """As its samples name it."""
        return str(self.os_thread_id or f"0x{self.thread_id:X}")


class Denied(Exception):
    """Its argument is the pid that may not be read."""


def dump(pids: Iterable[int]) -> dict[int, list[Thread] | str]:
    """Each process's threads, the main one first, or why they cannot be read."""
    found: dict[int, list[Thread] | str] = dict.fromkeys(pids, "")
    for _ in range(ATTEMPTS):
        left = [pid for pid, threads in found.items() if isinstance(threads, str)]
        with contextlib.ExitStack() as stack:
            spies = {p: stack.enter_context(_spy("dump", p, "--json", "--locals")) for p in left}
            found |= {pid: _threads(pid, spy) for pid, spy in spies.items()}
    return found


def _threads(pid: int, spy: "subprocess.Popen[bytes]") -> list[Thread] | str:
    try:
        output, errors = spy.communicate(timeout=TIME_LIMIT)
    except subprocess.TimeoutExpired:
        return "py-spy gave no answer"
    with contextlib.suppress(msgspec.DecodeError):
        return msgspec.json.decode(output, type=list[Thread])[::-1]
    message = errors.decode(errors="replace").strip()
    if _DENIED.search(message):
        raise Denied(pid)
    return "py-spy: " + message.removeprefix("Error: ").partition("\n")[0]


@contextlib.contextmanager
def sampling(pids: Iterable[int], seconds: int) -> Iterator[dict[int, dict[str, set[Sample]]]]:
    """After the block, which lasts `seconds` at least, it has each thread's distinct stacks."""
    samples: dict[int, dict[str, set[Sample]]] = {}
    options = ["--format=raw", "--idle", "--threads", f"--rate={RATE}", f"--duration={seconds}"]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        spies = {
            pid: stack.enter_context(_spy("record", pid, *options, f"--output={folder}/{pid}"))
            for pid in pids
        }
        yield samples
        for pid, spy in spies.items():
            with contextlib.suppress(subprocess.TimeoutExpired, FileNotFoundError):
                spy.communicate(timeout=seconds + TIME_LIMIT)
                samples[pid] = _samples(Path(folder, str(pid)).read_text(errors="replace"))


def _samples(collapsed: str) -> dict[str, set[Sample]]:
    """A line is `thread (ID): NAME;FUNCTION (FILE:LINE);... COUNT`."""
    samples = defaultdict(set)
    for line in collapsed.splitlines():
        thread, *frames = line.rpartition(" ")[0].split(";")
        if label := _SAMPLED_THREAD.match(thread):
            places = filter(None, map(_SAMPLED_FRAME.search, frames))
            samples[label[1]].add(tuple((place[1], int(place[2])) for place in places))
    return samples


@contextlib.contextmanager
def _spy(command: str, pid: int, *options: str) -> Iterator["subprocess.Popen[bytes]"]:
    words = [_program(), command, f"--pid={pid}", "--nonblocking", "--full-filenames", *options]
    pipe = subprocess.PIPE
    with subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe) as spy:
        try:
            yield spy
        finally:
            spy.kill()


def _program() -> str:
    """A kernel's PATH often lacks its own environment."""
    folders = [
        str(Path(sys.executable).parent),
        sysconfig.get_path("scripts"),
        sysconfig.get_path("scripts", sysconfig.get_preferred_scheme("user")),
        *os.get_exec_path(),
    ]
    if program := shutil.which("py-spy", path=os.pathsep.join(folders)):
        return program
    raise NbdistError(
        f"py-spy is missing: install it with `{sys.executable} -m pip install py-spy`."
    )
