"""What py-spy's readings of one process say: which thread runs the script, and whether it moved."""

import re
from collections.abc import Iterable, Mapping, Sequence

from nbdist.common.wording import clip
from nbdist.diagnose.outside.variables import COUNTER
from nbdist.inspection.py_spy import Sample, SpiedFrame, Thread
from nbdist.protocol.user_code import is_users

_SIMPLE = re.compile(r'-?[\d.]+|NaN|-?inf|True|False|None|".*"')
_WAITS_FOR_THREADS = ("/threading.py", "/selectors.py", "/queue.py")
_COMMUNICATES = ("/torch/distributed/", "/torch/autograd/")


def script_threads(threads: Sequence[Thread]) -> list[Thread]:
    """The main thread or the one that it waits for, and then autograd's, which carry on for it."""
    if not threads:
        return []
    script = threads[0]
    if script.frames and script.frames[0].filename.endswith(_WAITS_FOR_THREADS):
        script = next(filter(_communicates, threads[1:]), script)
    if not script.frames or "/torch/autograd/" not in script.frames[0].filename:
        return [script]
    return [script, *(t for t in threads[1:] if t is not script and not _started_by_python(t))]


def _communicates(thread: Thread) -> bool:
    return any(part in frame.filename for frame in thread.frames[:1] for part in _COMMUNICATES)


def _started_by_python(thread: Thread) -> bool:
    return any(frame.filename.endswith("/threading.py") for frame in thread.frames[-1:])


def outermost_first(threads: Iterable[Thread]) -> list[SpiedFrame]:
    return [frame for thread in threads for frame in reversed(thread.frames)]


def variables(frames: Iterable[SpiedFrame]) -> dict[str, str]:
    """The user's numbers, flags and strings, and the counters of a trainer's loop."""
    found: dict[str, str] = {}
    for frame in frames:
        for local in frame.locals or ():
            wanted = is_users(frame.filename) or COUNTER.fullmatch(local.name)
            if wanted and local.repr and _SIMPLE.fullmatch(local.repr):
                found.setdefault(local.name, local.repr)
    return found


def joins_as(frames: Iterable[SpiedFrame]) -> tuple[int, int] | None:
    """None if the script has left the rank and the world size to its launcher."""
    for frame in frames:
        if frame.name == "init_process_group" and "/torch/" in frame.filename:
            given = {local.name: local.repr or "" for local in frame.locals or ()}
            rank, size = given.get("rank", ""), given.get("world_size", "")
            if rank.isdecimal() and size.isdecimal():
                return int(rank), int(size)
    return None


def shortened(value: str) -> str:
    if re.fullmatch(r"-?\d+\.\d+", value):
        return f"{float(value):.6g}"
    return clip(value, 60)


def script_state(frames: Sequence[SpiedFrame]) -> object:
    """A library's frames are left out, since they change whenever it polls."""
    return [frame for frame in frames if is_users(frame.filename)], variables(frames)


def has_moved(threads: Iterable[Thread], samples: Mapping[str, set[Sample]]) -> tuple[bool, bool]:
    """At all, and in the user's own lines."""
    stacks = [samples.get(thread.label, set()) for thread in threads]
    lines = [{tuple(p for p in stack if is_users(p[0])) for stack in own} for own in stacks]
    return any(len(own) > 1 for own in stacks), any(len(own) > 1 for own in lines)
