"""Which ranks train the same model, and which of them are the odd ones out."""

from collections.abc import Sequence

from nbdist.common.grouping import group_by_value
from nbdist.protocol.silent import FirstSteps

Reports = dict[int, FirstSteps]

NAMED = 3


def replica_sets(reports: Reports) -> list[Reports]:
    groups = group_by_value({rank: report.replicas for rank, report in reports.items()}).values()
    return [{rank: reports[rank] for rank in ranks} for ranks in groups if len(ranks) > 1]


def step_stage(report: FirstSteps, step: int = 1) -> str:
    if report.lines.step is None:  # the weights are updated by hand
        return "after_first_backward"
    if step == 1:
        return "optimizer_step"
    return "training"


def listed(names: Sequence[str], count: int | None = None) -> str:
    """Write `a, b, c and 4 more`."""
    more = (count or len(names)) - len(names[:NAMED])
    shown = ", ".join(names[:NAMED])
    if more:
        return f"{shown} and {more:,} more"
    return shown
