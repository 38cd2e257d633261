"""Who holds the memory of each GPU, or of the host where there is none, as data."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from nbdist.common.units import size
from nbdist.common.wording import clip, counted
from nbdist.protocol.records import KERNEL, Gpu, GpuProcess
from nbdist.state import NodeState, RankState, RunState
from nbdist.views.phrases import UNFOLDED_RANKS, brief_ranks, culprits, spread

Holder = Literal["tensors", "cache", "context", "host", "other", "unknown"]

_LAST_READ = "as last read, before the run was stopped"


@dataclass(frozen=True)
class Share:
    holder: Holder
    label: str
    bytes: int


@dataclass(frozen=True)
class Gauge:
    name: str
    detail: str  # the GPU's model and ranks
    used: int | None
    total: int | None
    shares: list[Share] = field(default_factory=list)
    utilisation: int | None = None
    limit: int | None = None  # on tensor bytes
    problems: list[str] = field(default_factory=list)  # readings that are missing, and why

    @property
    def reading(self) -> str:
        if self.used is None:
            return "unavailable"
        if self.total:
            return f"{size(self.used)} of {size(self.total)}"
        return size(self.used)


@dataclass(frozen=True)
class Gauges:
    title: str
    shown: list[Gauge]
    notes: list[str]


def gauges(state: RunState) -> Gauges:
    """A run on CUDA shows its GPUs. A run on CPU shows its ranks, and any GPUs after them."""
    on_gpus, notes = _gpu_gauges(state)
    if state.device == "cuda" and on_gpus:
        return Gauges(_gpu_title(state), on_gpus, notes)
    on_host, host_notes = _host_gauges(state)
    samples = [node.sample for node in state.nodes.values() if node.sample]
    if state.device == "cpu":
        if on_gpus or not samples:
            why = "the ranks run on CPU"
        else:
            why = "no GPU, so ranks run on CPU"
    else:
        reason = next((sample.no_gpus for sample in samples if sample.no_gpus), "no reading yet")
        why = f"GPU readings are unavailable ({reason})"
    if state.stopped:
        return Gauges(f"Host memory {_LAST_READ}", on_host + on_gpus, host_notes + notes)
    return Gauges(f"Host memory: {why}", on_host + on_gpus, host_notes + notes)


def _gpu_title(state: RunState) -> str:
    if not state.stopped:
        return "GPU memory"
    if all(node.cleared for node in state.nodes.values()):
        return "GPU memory just after the ranks were ended"
    return f"GPU memory {_LAST_READ}"


def memory_table(state: RunState) -> list[list[str]]:
    """Each rank's own figures, under a row of headings. A column that no rank knows is left out."""
    ranks, _ = _notable_ranks(state)
    columns = {
        "on the host": [rank.resident for rank in ranks],
        "tensors": [rank.memory.allocated for rank in ranks],
        "peak of tensors": [rank.memory.peak for rank in ranks],
        "tensors and cache": [rank.memory.reserved for rank in ranks],
    }
    written = [
        [name, *("unknown" if count is None else size(count) for count in counts)]
        for name, counts in columns.items()
        if any(count is not None for count in counts)
    ]
    if any(limits := [rank.memory.limit for rank in ranks]):
        written.append(["limit on tensor bytes", *(size(n) if n else "none" for n in limits)])
    labels = ["", *(f"rank {rank.rank}" for rank in ranks)]
    return [list(row) for row in zip(labels, *written, strict=True)]


def _notable_ranks(state: RunState) -> tuple[list[RankState], list[RankState]]:
    """The culprits and the ranks that hold most, in order, and then all the others."""
    blamed = culprits(state)
    ranked = sorted(
        state.ranks, key=lambda r: (r.rank not in blamed, -(state.plotted_bytes(r) or 0))
    )
    return sorted(ranked[:UNFOLDED_RANKS], key=lambda rank: rank.rank), ranked[UNFOLDED_RANKS:]


def _gpu_gauges(state: RunState) -> tuple[list[Gauge], list[str]]:
    found = [
        (node, gpu)
        for _, node in sorted(state.nodes.items())
        for gpu in (node.sample.gpus if node.sample else ())
    ]
    blamed = {state.ranks[rank].memory.gpu for rank in culprits(state)} - {None}

    def interest(index: int) -> tuple[bool, bool, int]:
        gpu = found[index][1]
        return (gpu.uuid in blamed, gpu.used is None, gpu.used or 0)

    by_interest = sorted(range(len(found)), key=interest, reverse=True)
    shown = [_gpu_gauge(state, *found[index]) for index in sorted(by_interest[:UNFOLDED_RANKS])]
    rest = [found[index][1].used for index in by_interest[UNFOLDED_RANKS:]]
    return shown, _rest(rest, "more GPU")


def _rest(used: Sequence[int | None], noun: str) -> list[str]:
    known = [count for count in used if count is not None]
    if not used:
        return []
    if not known:
        return [counted(len(used), noun)]
    return [f"{counted(len(used), noun)}, using {spread(known, size)}"]


def _on(state: RunState, node: NodeState | None, name: str) -> str:
    if node and len(state.nodes) > 1:
        return f"{node.host} {name}"
    return name


def _gpu_gauge(state: RunState, node: NodeState, gpu: Gpu) -> Gauge:
    listed = {process.rank for process in gpu.processes or () if process.rank is not None}
    # A rank that has yet to choose a GPU names GPU 0, where it holds nothing.
    ours = [
        rank
        for rank in state.ranks
        if gpu.uuid and rank.memory.gpu == gpu.uuid
        if rank.memory.reserved or rank.rank in listed
    ]
    # Whether a rank was there at the time of the reading, which may be older than its end.
    living = [r for r in ours if r.rank in listed or not (r.exit or node.cleared)]
    ranks = listed | {rank.rank for rank in ours if not node.cleared}
    limits = [rank.memory.limit for rank in living if rank.memory.limit]
    problems = []
    if _is_lost(state, node):
        problems.append("its node is lost, so this is an old reading")
    reasons: dict[str, list[str]] = {}
    for reading, reason in gpu.unavailable.items():
        reasons.setdefault(reason, []).append(reading)
    for why, readings in reasons.items():
        if len(readings) > 3:
            problems.append(why)
        else:
            problems.append(f"{', '.join(readings)} unavailable: {why}")
    rank_names = ""
    if ranks:
        rank_names = brief_ranks(ranks)
    return Gauge(
        name=_on(state, node, f"GPU {gpu.index}"),
        detail=" · ".join(filter(None, [rank_names, gpu.name])),
        used=gpu.used,
        total=gpu.total,
        shares=_gpu_shares(gpu, living) if gpu.used is not None else [],
        utilisation=gpu.utilisation,
        limit=sum(limits) or None,
        problems=problems,
    )


def _is_lost(state: RunState, node: NodeState) -> bool:
    return any(state.nodes.get(index) is node for index in state.lost_nodes)


def _gpu_shares(gpu: Gpu, ours: Sequence[RankState]) -> list[Share]:
    tensors = sum(rank.memory.allocated or 0 for rank in ours)
    reserved = max(tensors, sum(rank.memory.reserved or 0 for rank in ours))
    processes = gpu.processes or ()
    held = sum(process.used or 0 for process in processes if process.rank is not None)
    # In a container NVML gives the host's pids, so an unseen process may be one of our ranks.
    unmatched = {rank.rank for rank in ours} - {process.rank for process in processes}
    others = [p for p in processes if p.rank is None and (p.command or not unmatched)]
    shares = [
        *_tensor_shares(ours),
        Share("cache", "cache", reserved - tensors),
        Share("context", "context", held - reserved),
        *_other_shares(others),
    ]
    shares = [share for share in shares if share.bytes > 0]
    rest = (gpu.used or 0) - sum(share.bytes for share in shares)
    known = gpu.processes is not None and not unmatched and all(p.used for p in processes)
    if known:
        label = "driver"
    else:
        label = "context, driver or other processes"
    if rest > 0:
        return [*shares, Share("unknown", label, rest)]
    return shares


def _tensor_shares(ours: Sequence[RankState]) -> list[Share]:
    if not 1 < len(ours) <= UNFOLDED_RANKS:
        return [Share("tensors", "tensors", sum(rank.memory.allocated or 0 for rank in ours))]
    return [
        Share("tensors", f"rank {rank.rank}'s tensors", rank.memory.allocated or 0) for rank in ours
    ]


def _other_shares(processes: Sequence[GpuProcess]) -> Iterator[Share]:
    largest = sorted(processes, key=lambda process: process.used or 0, reverse=True)
    for process in largest[:3]:
        if process.command == KERNEL:
            yield Share("other", KERNEL, process.used or 0)
            continue
        command = ""
        if process.command:
            command = f" ({clip(process.command, 40)})"
        yield Share("other", f"pid {process.pid}{command}", process.used or 0)
    if rest := largest[3:]:
        yield Share("other", f"{len(rest)} more", sum(process.used or 0 for process in rest))


def _host_gauges(state: RunState) -> tuple[list[Gauge], list[str]]:
    shown, rest = _notable_ranks(state)
    notes = _rest([rank.resident for rank in rest], "more rank")
    samples = [node.sample for node in state.nodes.values() if node.sample]
    if samples:
        tightest = min(samples, key=lambda sample: sample.host_available)
        if len(samples) == 1:
            which = "The host"
        else:
            which = "The fullest host"
        free, total = size(tightest.host_available), size(tightest.host_total)
        notes.append(f"{which} has {free} of {total} available")
    return [_host_gauge(state, rank) for rank in shown], notes


def _host_gauge(state: RunState, rank: RankState) -> Gauge:
    name = _on(state, state.nodes.get(rank.node), f"rank {rank.rank}")
    detail = ""
    if rank.pid:
        detail = f"pid {rank.pid}"
    if rank.resident is None:
        return Gauge(name, detail, None, None)
    if not rank.alive:
        return Gauge(name, "last reading", rank.resident, None, [Share("host", "", rank.resident)])
    tensors = 0
    if state.device == "cpu":
        tensors = rank.memory.allocated or 0
    rest = max(rank.resident - tensors, 0)
    if tensors:
        shares = [Share("tensors", "tensors", tensors), Share("host", "the rest", rest)]
    else:
        shares = [Share("host", "", rest)]
    return Gauge(name, detail, rank.resident, None, shares, limit=rank.memory.limit)
