"""Which ranks train the same model, and which of them are the odd ones out."""

from nbdist.common.grouping import group_by_value
from nbdist.protocol.silent import FirstSteps
from nbdist.state import RunState

Reports = dict[int, FirstSteps]

# A script that seems to average its weights now and then gets this many steps to do so.
PATIENCE = 1000


def is_one_job(state: RunState) -> bool:
    """Attached processes may belong to several, as a trainer's and an inference server's do."""
    if state.abilities.owns_ranks:
        return True
    unseen = state.join_status is not None and any(state.join_status.unseen.values())
    return not unseen and any(len(g.ranks) == len(state.ranks) for g in state.groups.values())


def first_steps_reports(state: RunState) -> Reports:
    """Each rank's latest, or none while some rank is still on its way through the first steps."""
    reports = {}
    for rank in state.ranks:
        latest = next((n for n in reversed(rank.notes) if isinstance(n, FirstSteps)), None)
        if rank.phase in ("starting", "running") and not (latest and latest.final):
            return {}
        if latest is not None:
            reports[rank.rank] = latest
    return reports


def is_a_sweep(reports: Reports) -> bool:
    """Ranks that exchange nothing, and differ in their optimizers, train apart on purpose."""
    if any(report.joined or report.wrapper for report in reports.values()):
        return False
    steps = zip(*(report.updates[:2] for report in reports.values()), strict=False)
    return any(len({update.settings for update in updates}) > 1 for updates in steps)


def may_yet_average(state: RunState, reports: Reports) -> bool:
    return any(r.may_average and state.ranks[rank].step < PATIENCE for rank, r in reports.items())


def replica_sets(reports: Reports) -> list[Reports]:
    groups = group_by_value({rank: report.replicas for rank, report in reports.items()}).values()
    return [{rank: reports[rank] for rank in ranks} for ranks in groups if len(ranks) > 1]


def step_stage(report: FirstSteps, step: int = 1) -> str:
    if report.lines.step is None:  # the weights are updated by hand
        return "after_first_backward"
    if step == 1:
        return "optimizer_step"
    return "training"
