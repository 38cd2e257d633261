"""Ranks that split one model between them, and so have to be fed one batch."""

from nbdist.common.wording import name_ranks
from nbdist.diagnose.live.findings import finding, name_group
from nbdist.diagnose.live.silent.replicas import Reports
from nbdist.protocol.parallelism import Microbatches, TensorParallel
from nbdist.protocol.silent import FirstSteps
from nbdist.protocol.verdict import Verdict
from nbdist.state import RunState


def split_batch_verdict(state: RunState, reports: Reports) -> Verdict | None:
    plans = {note.group: note for rank in state.ranks for note in rank.noted(TensorParallel)}
    groups = [state.groups[key] for key, plan in plans.items() if plan.shares_input]
    split = [group for group in groups if _fed_differently([reports.get(r) for r in group.ranks])]
    if not split:
        return None
    ranks = sorted(rank for group in split for rank in group.ranks)
    first = reports[ranks[0]]
    return finding(
        state,
        "suspect",
        "data-coverage",
        ranks,
        f"{name_ranks(split[0].ranks)} split the model's layers between them and are fed different "
        "batches, so each layer adds up parts of different inputs.",
        evidence=[f"The model's inputs differ within {name_group(split[0])} at every backward"],
        fixes=[data_parallel_fix(state, first)],
        confidence="likely",
        where=first.lines.loader or first.lines.forward,
        stage="first_forward",
    )


def _fed_differently(reports: list[FirstSteps | None]) -> bool:
    """The first few may be a warm-up on a dummy batch."""
    inputs = [[feed.inputs for feed in report.feeds] if report else [] for report in reports]
    backwards = list(zip(*inputs, strict=False))
    telling = backwards[len(backwards) // 3 :]
    return bool(telling) and all(None not in fed and len(set(fed)) > 1 for fed in telling)


def splits_the_model(state: RunState, report: FirstSteps) -> bool:
    """Whether some ranks are not replicas of each other, so that the global rank will not do."""
    replicas = state.groups.get(report.replicas)
    in_part = replicas is not None and 1 < len(replicas.ranks) < len(state.ranks)
    return in_part or any(r.noted(TensorParallel) or r.noted(Microbatches) for r in state.ranks)


def data_parallel_fix(state: RunState, report: FirstSteps) -> str:
    replicas = state.groups.get(report.replicas)
    rank = "the data-parallel rank"
    if replicas is not None and replicas.dimension:
        rank += f', `mesh["{replicas.dimension}"].get_local_rank()`,'
    if report.lines.loader is None:
        choose = f"Seed or index the data by {rank} and not by the global rank"
    else:
        choose = (
            f"Give the DataLoader at {report.lines.loader} a DistributedSampler with {rank} as "
            "`rank`, and the number of replicas as `num_replicas`"
        )
    return f"{choose}: ranks that split one model must keep the same batch."
