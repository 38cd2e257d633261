"""From the files of torch's flight recorder to the records that the rules for live runs know."""

import os
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from nbdist.common.wording import counted
from nbdist.diagnose.outside.dumps import RankDump, judge_dumps
from nbdist.errors import NbdistError
from nbdist.inspection.jobs import MOST_RANKS
from nbdist.inspection.sources import Sources
from nbdist.machine.isolated import NoAnswer, ask_fresh_process
from nbdist.protocol.events import RankStatus
from nbdist.protocol.flight_recorder import Dump, Entry
from nbdist.protocol.records import Collective, Group, RankMemory
from nbdist.protocol.verdict import Verdict
from nbdist.state import RankState, RunState

LARGEST_DUMP = 64 * 2**20  # bytes; 2,000 calls take about one MiB
MOST_DUMPS = 1024
TIME_LIMIT = 10.0  # seconds, and one more for each MiB

_START = re.compile(
    rb'\x80[\2\3][}\](c]|\x80[\4\5]\x95|\{\s*"(comm_lib_version|nccl_comm_state|pg_config)"'
    rb'|\{\s*"entries":\s*\[\s*\{\s*"collective_seq_id"'
)
_OPS = {
    "all_reduce_barrier": "barrier",
    "_all_gather_base": "all_gather",
    "_reduce_scatter_base": "reduce_scatter",
    "allreduce_coalesced": "all_reduce",
}
_SAME_SIZES = ("all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter")
_DTYPES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "Long": "int64",
    "Int": "int32",
}
_MESSAGE = re.compile(r"(send|recv) \d+(?:->|<-)(\d{1,6})")


def is_dump(path: Path) -> bool:
    """A pipe is never opened, since that would take the start of its log."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return bool(_START.match(file.read(128)))
    except (OSError, ValueError):
        return False


def explain_dumps(paths: Sequence[Path]) -> Verdict:
    files = _by_rank(paths)
    dumps = dict(zip(files, _load(list(files.values())), strict=True))
    if not any(dump.entries for dump in dumps.values()):
        raise NbdistError(
            "The dumps hold no collectives. Switch the recorder on with TORCH_FR_BUFFER_SIZE=2000 "
            "(in torch 2.6, TORCH_NCCL_TRACE_BUFFER_SIZE)."
        )
    made = [entry.time_created_ns / 1e9 for dump in dumps.values() for entry in dump.entries]
    sources, groups = Sources(min(made)), _groups(dumps)
    size = 1 + max(*dumps, *(rank for group in groups.values() for rank in group.ranks))
    ranks = [RankState(rank, phase="running") for rank in range(size)]
    state = RunState("", "", "cpu", ranks, groups=groups, routes=sources.routes)
    found = {}
    for rank, dump in dumps.items():
        calls = list(_calls(dump, groups, sources))
        status = RankStatus(None, 0, RankMemory(), tuple(call for call, _ in calls), False)
        state.apply(status, 0.0, rank=rank)
        unfinished = [(call, entry) for call, entry in calls if not entry.has_ended]
        since = [entry.time_created_ns / 1e9 for _, entry in unfinished[:1] or calls[-1:]]
        written = files[rank].stat().st_mtime
        found[rank] = RankDump(
            [call for call, _ in unfinished], written - min(since, default=written)
        )
    return judge_dumps(state, found)


def _by_rank(paths: Sequence[Path]) -> dict[int, Path]:
    """A dump does not say whose it is. torch ends its name with the rank."""
    if len(paths) > MOST_DUMPS:
        raise NbdistError(f"{len(paths):,} dumps are too many: pass up to {MOST_DUMPS:,}.")
    files: dict[int, Path] = {}
    for path in paths:
        numbers = re.findall(r"\d+", path.name)
        if not numbers or int(numbers[-1]) >= MOST_RANKS:
            raise NbdistError(f"The name of {path} must end with its rank, as in trace_3.")
        if (other := files.setdefault(int(numbers[-1]), path)) != path:
            raise NbdistError(
                f"{other} and {path} are of one rank: name only the dumps of one run."
            )
        if path.stat().st_size > LARGEST_DUMP:
            raise NbdistError(
                f"{path} is a pickle or a dump of more than 64 MiB, which is the limit. For a "
                "smaller dump, lower TORCH_FR_BUFFER_SIZE."
            )
    return dict(sorted(files.items()))


def _load(paths: list[Path]) -> list[Dump]:
    limit = TIME_LIMIT + sum(path.stat().st_size for path in paths) // 2**20
    function, names = "flight_recorder.load_dumps", map(str, paths)
    way_out = "Pass the files as torch wrote them."
    try:
        dumps = ask_fresh_process(
            sys.executable, os.environ, function, list[Dump | str], limit, *names
        )
    except NoAnswer as reason:
        which = str(paths[0]) if len(paths) == 1 else f"One of the {counted(len(paths), 'file')}"
        raise NbdistError(
            f"{which} is not a whole flight-recorder dump: its reader {reason}. {way_out}"
        ) from None
    if isinstance(dumps[-1], str):
        path = paths[len(dumps) - 1]
        raise NbdistError(f"{path} is not a whole flight-recorder dump: {dumps[-1]}. {way_out}")
    return [dump for dump in dumps if isinstance(dump, Dump)]


def _listed(dump: Dump, name: str) -> tuple[int, ...]:
    numbers = re.findall(r"\b\d{1,6}\b", dump.groups[name].ranks) if name in dump.groups else []
    return tuple(rank for rank in map(int, numbers) if rank < MOST_RANKS)


def _key(dump: Dump, name: str) -> str:
    """The groups of one split have one name."""
    return f"{name} {_listed(dump, name)[:1]}"


def _groups(dumps: dict[int, Dump]) -> dict[str, Group]:
    """gloo lists no members, so its groups have the ranks that used them, and the default all."""
    groups: dict[str, Group] = {}
    for rank, dump in dumps.items():
        for name, purpose in dict.fromkeys(entry.process_group for entry in dump.entries):
            key, members = _key(dump, name), _listed(dump, name)
            if not members and purpose == "default_pg":
                members = tuple(range(max(dumps) + 1))
            elif not members:
                members = (*(groups[key].ranks if key in groups else ()), rank)
            dimension = purpose.removeprefix("mesh_") if purpose.startswith("mesh_") else ""
            groups[key] = Group(key, name, members, "", 0.0, dimension)
    return groups


def _calls(
    dump: Dump, groups: dict[str, Group], sources: Sources
) -> Iterator[tuple[Collective, Entry]]:
    """Of sends and recvs, only those that have not ended: the dump does not number them by peer."""
    keys = {name: _key(dump, name) for name in {entry.process_group[0] for entry in dump.entries}}
    stacks = [sources.call(sources.frames(stack), "") for stack in dump.stacks]
    # The calls of a batch never end by themselves. One further entry stands for them all.
    ended_batches = {
        _batch(e) for e in dump.entries if e.profiling_name.endswith(":coalesced") and e.has_ended
    }
    # The new NCCL backend may leave a call marked as scheduled after later ones have ended.
    last_ended = {
        e.process_group: e.collective_seq_id
        for e in dump.entries
        if e.profiling_name.startswith("nccl2:") and e.has_ended
    }
    messages: Counter[object] = Counter()
    for entry in dump.entries:
        backend, _, name = entry.profiling_name.partition(":")
        group = groups[keys[entry.process_group[0]]]
        overtaken = entry.collective_seq_id < last_ended.get(entry.process_group, 0)
        if _batch(entry) in ended_batches or (overtaken and not _MESSAGE.fullmatch(name)):
            entry = replace(entry, retired=True)
        call = replace(stacks[entry.stack], group=group.key, enqueued=backend != "gloo")
        if entry.thread_name.startswith("pt_autograd") and not call.origin:
            call = replace(call, origin="backward")
        if message := _MESSAGE.fullmatch(name):
            if not entry.has_ended and int(message[2]) < len(group.ranks):
                op, peer = message[1], group.ranks[int(message[2])]
                messages[group.key, op, peer] += 1
                yield replace(call, op=op, peer=peer, seq=messages[group.key, op, peer]), entry
        elif name != "coalesced" and entry.collective_seq_id:
            yield _with_arguments(call, _OPS.get(name, name), entry), entry


def _batch(entry: Entry) -> object:
    return entry.process_group, entry.collective_seq_id, entry.p2p_seq_id


def _with_arguments(call: Collective, op: str, entry: Entry) -> Collective:
    call = replace(call, op=op, seq=entry.collective_seq_id)
    if op not in _SAME_SIZES or len(entry.output_sizes) != 1 or not entry.input_dtypes:
        return call
    shapes = entry.output_sizes if op == "reduce_scatter" else entry.input_sizes
    dtype = entry.input_dtypes[0]
    return replace(call, shapes=shapes[:1], dtype=_DTYPES.get(dtype, dtype.lower()))
