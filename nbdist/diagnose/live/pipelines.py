"""Stages of a pipeline whose schedules do not fit each other."""

from collections import defaultdict

from nbdist.common.grouping import group_by_value
from nbdist.common.wording import at, ranks_that
from nbdist.diagnose.live.findings import finding
from nbdist.diagnose.shared.minority import minority
from nbdist.protocol.parallelism import Microbatches
from nbdist.protocol.verdict import Verdict
from nbdist.state import RunState


def microbatch_verdict(state: RunState) -> Verdict | None:
    """The error or the hang that follows says nothing of the counts."""
    if not (state.failed_ranks or state.stuck):
        return None
    schedules: dict[tuple[str, int], dict[int, Microbatches]] = defaultdict(dict)
    for rank in state.ranks:
        for index, note in enumerate(rank.noted(Microbatches)):
            schedules[note.group, index][rank.rank] = note
    for notes in schedules.values():
        counts = {rank: note.count for rank, note in notes.items()}
        if len(camps := group_by_value(counts)) > 1:
            odd = minority(counts) or sorted(counts)[1:]  # in a tie, the first stage is the usual
            told = (f"{ranks_that(ranks, 'has', 'have')} {n}" for n, ranks in camps.items())
            where = notes[odd[0]].where
            return finding(
                state,
                "failed" if state.failed_ranks else "hung",
                "collective-mismatch",
                odd,
                f"The pipeline's stages have different numbers of microbatches: {', '.join(told)}.",
                fixes=[f"Give the schedule{at(where)} the same n_microbatches on every stage."],
                where=where,
            )
    return None
