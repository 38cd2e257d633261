"""Runs the rules that read the ranks' reports of their first steps."""

from collections.abc import Iterator

from nbdist.diagnose.live.silent.divergence import divergence_verdict
from nbdist.diagnose.live.silent.ineffective_training import (
    duplicates_verdict,
    lone_verdict,
    neglect_verdict,
)
from nbdist.diagnose.live.silent.replicas import (
    first_steps_reports,
    is_a_sweep,
    is_one_job,
    may_yet_average,
)
from nbdist.diagnose.live.silent.shared_batches import split_batch_verdict
from nbdist.diagnose.live.silent.split_replicas import split_replicas_verdict
from nbdist.protocol.verdict import Verdict
from nbdist.state import RunState


def first_steps_verdicts(state: RunState) -> Iterator[Verdict | None]:
    reports = first_steps_reports(state)
    if not reports or not is_one_job(state):
        return
    if is_a_sweep(reports):
        yield neglect_verdict(state, reports, None)
        return
    yield split_batch_verdict(state, reports)
    lone = divergence = None
    if not may_yet_average(state, reports):
        lone = lone_verdict(state, reports)
        if not lone:
            divergence = divergence_verdict(state, reports)
            if not divergence:
                yield split_replicas_verdict(state, reports)
    yield from (lone, divergence, neglect_verdict(state, reports, divergence))
    if not lone:
        yield duplicates_verdict(state, reports)


def first_steps_checked(state: RunState) -> Iterator[str]:
    reports = first_steps_reports(state)
    if not reports:
        yield "Not checked: replicas, batches and the optimizer, which need a backward on each rank"
        return
    if not is_one_job(state):
        yield "Not checked: replicas, batches and the optimizer, since the ranks are not one job"
        return
    backwards = min(len(report.feeds) for report in reports.values())
    if is_a_sweep(reports):
        yield "Not checked: replicas and data, since each rank trains alone, with its own settings"
    elif len(reports) > 1 and backwards:
        yield f"The ranks' batches were compared for backwards 1 to {backwards}"
    yield "The optimizer was checked to hold the parameters that get gradients in the first steps"
