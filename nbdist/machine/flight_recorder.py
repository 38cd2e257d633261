"""Loads the dumps of torch's flight recorder. It runs in a fresh process with limits.

A pickle that names no class runs no code, but it can still take any amount of memory or time.
"""

import io
import pickle
import resource
from collections import Counter
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from nbdist.protocol.flight_recorder import Dump, Entry, GroupConfig, StackEntry

MOST_MEMORY = 2**30  # bytes
KEPT_PER_GROUP = 256  # calls that have ended
MOST_FRAMES = 200


class _Frame(msgspec.Struct):
    name: str
    filename: str
    line: int


class _File(msgspec.Struct):
    version: str
    pg_config: dict[str, GroupConfig]
    entries: list[dict[str, Any]] = []


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it would call {module[:80]}.{name[:80]}, which was refused")


def load_dumps(*paths: str) -> list[Dump | str]:
    """It stops at the first that cannot be read, and gives the reason in its place."""
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_MEMORY, MOST_MEMORY))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    dumps: list[Dump | str] = []
    for path in paths:
        try:
            dumps.append(_load(Path(path).read_bytes()))
        except (MemoryError, RecursionError):
            return [*dumps, "it unpacks to far more than any dump holds"]
        except EOFError:
            return [*dumps, "it was cut off"]
        except Exception as error:  # a damaged pickle may raise any
            cut_off = "truncated" in str(error)
            return [*dumps, "it was cut off" if cut_off else str(error)[:200]]
    return dumps


def _load(content: bytes) -> Dump:
    if content.startswith(b"{"):
        file = msgspec.json.decode(content, type=_File)
    else:
        file = msgspec.convert(_PlainData(io.BytesIO(content)).load(), _File)
    stacks: dict[tuple[StackEntry, ...], int] = {}
    entries, ended = [], Counter[str]()
    for fields in reversed(file.entries):
        entry = msgspec.convert(fields, Entry)
        ended[entry.process_group[0]] += entry.has_ended
        if not entry.has_ended or ended[entry.process_group[0]] <= KEPT_PER_GROUP:
            frames = msgspec.convert(fields.get("frames", []), list[_Frame])[:MOST_FRAMES]
            stack = tuple((frame.filename, frame.line, frame.name) for frame in reversed(frames))
            number = stacks.setdefault(stack, len(stacks))
            entries.append(msgspec.structs.replace(entry, stack=number))
    return Dump(file.pg_config, entries[::-1], list(stacks))
