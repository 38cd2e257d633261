"""Asks the ranks what their memory holds, and adds what only the node can see."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from nbdist.cluster.core import ClusterCore
from nbdist.common.wording import ranks_that, sentence
from nbdist.diagnose.shared.memory import beside_tensors
from nbdist.errors import NbdistError
from nbdist.protocol.memory import RankReport


@dataclass(frozen=True)
class MemoryReport:
    ranks: dict[int, RankReport]
    # For each rank on a GPU, the rest of that GPU now. None is a reading that cannot be had.
    beside: dict[int, dict[str, int | None]]
    on_gpu: bool
    missing: tuple[str, ...] = ()  # why some ranks are left out


def memory_report(cluster: ClusterCore, ranks: Iterable[int] | None = None) -> MemoryReport:
    request = cluster.request("memory_report", {}, ranks)
    with cluster.lock:
        state, replies = cluster.state, sorted(request.replies.items())
        reports = {r: msgspec.convert(got.value, RankReport) for r, got in replies if got.value}
        beside = {
            rank: beside_tensors(state, state.ranks[rank], report.allocator)
            for rank, report in reports.items()
            if report.allocator is not None
        }
        gone = [rank.rank for rank in state.ranks if ranks is None and not rank.alive]
    problem = None
    if gone:
        problem = sentence(f"{ranks_that(gone, 'is', 'are')} gone.")
    if request.errors or not (problem or len(reports) == len(replies)):
        problem = cluster.problem_with(request)
    if not reports:
        raise NbdistError(f"No rank could say what its memory holds. {problem}")
    return MemoryReport(reports, beside, state.device == "cuda", (problem,) if problem else ())


def save_snapshots(cluster: ClusterCore, file: Path, ranks: Iterable[int] | None) -> list[Path]:
    """Several ranks get a file each, as in `snapshot.rank1.pickle`."""
    if cluster.spec.device != "cuda":
        raise NbdistError("Snapshots come from torch's CUDA allocator, and these ranks are on CPU.")
    if not file.parent.is_dir() or file.is_dir():
        raise NbdistError(f"--snapshot needs a file in a folder that exists, not {str(file)!r}.")
    snapshots, written = cluster.ask("memory_snapshot", bytes, ranks), []
    for rank, snapshot in snapshots.items():
        if len(snapshots) == 1:
            path = file
        else:
            path = file.with_stem(f"{file.stem}.rank{rank}")
        try:
            path.write_bytes(snapshot)
        except OSError as error:
            raise NbdistError(f"{path} cannot be written: {error.strerror}.") from None
        written.append(path)
    return written
