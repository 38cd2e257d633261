"""Weights that should be equal on ranks that split a model, and that nothing makes equal."""

from nbdist.common.wording import at, name_ranks
from nbdist.diagnose.live.findings import finding
from nbdist.diagnose.live.silent.divergence import CAUSE, MAX_CAMPS
from nbdist.diagnose.live.silent.replicas import Reports, step_stage
from nbdist.protocol.parallelism import Microbatches, TensorParallel
from nbdist.protocol.verdict import Verdict
from nbdist.state import RankState, RunState


def split_replicas_verdict(state: RunState, reports: Reports) -> Verdict | None:
    if len(reports) < len(state.ranks) or any(r.averages_weights for r in reports.values()):
        return None
    return _unjoined_pipelines(state, reports) or _different_starts(state, reports)


def _unjoined_pipelines(state: RunState, reports: Reports) -> Verdict | None:
    groups = {note.group for rank in state.ranks for note in rank.noted(Microbatches)}
    pipelines = sorted({state.groups[key].ranks for key in groups})
    apart = len(pipelines) > 1 and sum(map(len, pipelines)) == len(reports)
    if not apart or any(r.replicas or r.wrapper or not r.updates for r in reports.values()):
        return None
    first = reports[0]
    return finding(
        state,
        "suspect",
        CAUSE,
        sorted(reports),
        f"no gradient passes between the {len(pipelines)} pipelines, so each trains its own model.",
        evidence=[f"The pipelines: {'; '.join(map(name_ranks, pipelines[:MAX_CAMPS]))}"],
        fixes=[
            "Wrap each stage's module in fully_shard or DDP over the data-parallel group, or "
            f"all_reduce its gradients over that group before the step{at(first.lines.step)}."
        ],
        confidence="likely",
        where=first.lines.step,
        stage=step_stage(first),
    )


def _different_starts(state: RunState, reports: Reports) -> Verdict | None:
    """Only the start counts, since such weights may drift in their last bits on GPUs."""
    plans = {note.group: note for rank in state.ranks for note in rank.noted(TensorParallel)}
    for key, plan in plans.items():
        ranks = list(state.groups[key].ranks)
        members = [reports[rank] for rank in ranks]
        if any(report.names or not report.updates for report in members):
            continue
        differ = len({report.start for report in members}) > 1
        if plan.shares_input and differ and not _splits_by_hand(state.ranks[ranks[0]]):
            lines = members[0].lines
            return finding(
                state,
                "suspect",
                CAUSE,
                ranks,
                f"{name_ranks(ranks)} split the model's layers between them, and start with "
                "different weights in the layers that are not split.",
                evidence=["parallelize_module sends only the weights that its plan splits"],
                fixes=[
                    f"Build the model with the same seed{at(lines.seed)} on every rank of a "
                    "tensor-parallel group, or broadcast the weights that are not split."
                ],
                confidence="likely",
                where=lines.seed or lines.forward,
                stage="first_forward",
            )
    return None


def _splits_by_hand(rank: RankState) -> bool:
    """As an embedding does that holds a part of the vocabulary in a plain tensor."""
    own = (call for call in rank.collectives if not call.origin)
    return any(call.where and call.where.function == "forward" for call in own)
