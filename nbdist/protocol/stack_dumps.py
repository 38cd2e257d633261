"""faulthandler's dumps, as records."""

import re
from pathlib import Path

from nbdist.protocol.records import Stack
from nbdist.protocol.user_code import frame_at, is_plumbing

_THREAD = re.compile(r"^(Current thread|Thread) (0x[0-9a-f]+).*:\n((?: .*\n)*)", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


def read_dump(file: Path, start: int) -> list[Stack]:
    """Parse what faulthandler wrote from `start` on. The faulting or main thread comes first."""
    try:
        dump = file.read_bytes()[start:].decode(errors="replace")
    except OSError:
        return []
    threads = _THREAD.findall(dump)
    crashed = "Fatal Python error" in dump
    stacks: list[Stack] = []
    for index, (kind, address, body) in enumerate(reversed(threads)):  # the main thread is last
        entries = [(_unescaped(f), int(n), name) for f, n, name in _FRAME.findall(body)]
        frames = tuple(frame_at(*entry) for entry in entries[::-1] if not is_plumbing(entry[0]))
        if index == 0 or not any(name == "_run" and is_plumbing(f) for f, _, name in entries):
            if index == 0:
                thread_name = "MainThread"
            else:
                thread_name = f"thread {address}"
            stack = Stack(thread_name, frames)
            faulted = crashed and kind == "Current thread" and frames
            stacks.insert(0 if faulted else len(stacks), stack)
    return stacks


def _unescaped(file: str) -> str:
    """faulthandler writes ASCII only."""
    escape = r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))"
    return re.sub(escape, lambda found: chr(int(found[found.lastindex or 1], 16)), file)
