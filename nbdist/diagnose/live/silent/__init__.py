"""Verdicts on runs that raise nothing and still do not train as they should."""

from collections.abc import Iterator

from nbdist.diagnose.live.silent.divergence import divergence_verdict
from nbdist.diagnose.live.silent.ineffective_training import (
    duplicates_verdict,
    lone_verdict,
    neglect_verdict,
)
from nbdist.diagnose.live.silent.non_finite import non_finite_verdict
from nbdist.diagnose.live.silent.shared_batches import split_batch_verdict
from nbdist.protocol.silent import FirstSteps
from nbdist.protocol.verdict import Verdict
from nbdist.state import RankState, RunState

# A script that seems to average its weights now and then gets this many steps to do so.
PATIENCE = 1000


class SilentFaults:
    """The rules are pure. This spares them from running while nothing that they read changes."""

    def __init__(self) -> None:
        self._seen: list[object] = []
        self._verdicts: list[Verdict] = []

    def review(self, state: RunState) -> list[Verdict]:
        seen: list[object] = [
            (rank.notes[-1] if rank.notes else None, rank.phase, rank.step < PATIENCE)
            for rank in state.ranks
        ]
        if seen != self._seen:
            self._seen, self._verdicts = seen, silent_verdicts(state)
        return self._verdicts


def silent_verdicts(state: RunState) -> list[Verdict]:
    """The gravest first."""
    return list(filter(None, _findings(state)))


def _findings(state: RunState) -> Iterator[Verdict | None]:
    yield non_finite_verdict(state)
    reports = _reports(state)
    if not reports or not _is_one_job(state):
        return
    yield split_batch_verdict(state, reports)
    lone = divergence = None
    if not any(_may_yet_average(state.ranks[rank], report) for rank, report in reports.items()):
        lone = lone_verdict(state, reports)
        if not lone:
            divergence = divergence_verdict(state, reports)
    yield from (lone, divergence, neglect_verdict(state, reports, divergence))
    if not lone:
        yield duplicates_verdict(state, reports)


def _is_one_job(state: RunState) -> bool:
    """Attached processes may belong to several, as a trainer's and an inference server's do."""
    if state.abilities.owns_ranks:
        return True
    unseen = state.join_status is not None and any(state.join_status.unseen.values())
    return not unseen and any(len(g.ranks) == len(state.ranks) for g in state.groups.values())


def _reports(state: RunState) -> dict[int, FirstSteps]:
    """Each rank's latest, or none while some rank is still on its way through the first steps."""
    reports = {}
    for rank in state.ranks:
        latest = next((n for n in reversed(rank.notes) if isinstance(n, FirstSteps)), None)
        if rank.phase in ("starting", "running") and not (latest and latest.final):
            return {}
        if latest is not None:
            reports[rank.rank] = latest
    return reports


def _may_yet_average(rank: RankState, report: FirstSteps) -> bool:
    return report.may_average and rank.step < PATIENCE
