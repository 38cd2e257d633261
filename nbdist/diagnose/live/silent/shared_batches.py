"""Ranks that split one model between them, and so have to be fed one batch."""

from nbdist.common.wording import at, name_ranks
from nbdist.diagnose.live.findings import finding, name_group
from nbdist.diagnose.live.silent.epochs import epochs_of, first_of, is_prepared
from nbdist.diagnose.live.silent.replicas import Reports
from nbdist.protocol.parallelism import Microbatches, SummedActivations, TensorParallel
from nbdist.protocol.records import Group
from nbdist.protocol.silent import FirstSteps
from nbdist.protocol.verdict import Verdict
from nbdist.state import RunState


def split_batch_verdict(state: RunState, reports: Reports) -> Verdict | None:
    return _tensor_parallel_verdict(state, reports) or _pipeline_verdict(state, reports)


def _tensor_parallel_verdict(state: RunState, reports: Reports) -> Verdict | None:
    plans = {note.group: note for rank in state.ranks for note in rank.noted(TensorParallel)}
    groups = [state.groups[key] for key, plan in plans.items() if plan.shares_input]
    sums = {note.group: note for rank in state.ranks for note in rank.noted(SummedActivations)}
    # Without a plan, different inputs prove nothing: each rank may take some of a row's features.
    by_hand = [state.groups[key] for key in sorted(sums.keys() - plans.keys())]
    by_hand = [group for group in by_hand if not _are_replicas(state, reports, group)]
    groups += [group for group in by_hand if _draw_differently(state, group.ranks, streams=True)]
    split = [group for group in groups if _fed_differently([reports.get(r) for r in group.ranks])]
    if not split:
        return None
    evidence = [f"The model's inputs differ within {name_group(split[0])} at every backward"]
    if summed := sums.get(split[0].key):
        evidence.append(f"The forward adds up their activations{at(summed.where)}")
    summary = (
        f"{name_ranks(split[0].ranks)} split the model's layers between them and are fed different "
        "batches, so each layer adds up parts of different inputs."
    )
    return _verdict(state, reports, split, summary, evidence)


def _pipeline_verdict(state: RunState, reports: Reports) -> Verdict | None:
    """The first stage takes the inputs from its batch, and the last one the targets."""
    keys = {note.group for rank in state.ranks for note in rank.noted(Microbatches)}
    groups = [state.groups[key] for key in sorted(keys)]
    split = [g for g in groups if _draw_differently(state, (g.ranks[0], g.ranks[-1]))]
    if not split or split[0].ranks[0] not in reports:
        return None
    first, last = split[0].ranks[0], split[0].ranks[-1]
    summary = (
        f"The pipeline's first stage, rank {first}, and its last, rank {last}, draw different "
        "rows, so the targets do not belong to the inputs."
    )
    return _verdict(state, reports, split, summary, [])


def _verdict(
    state: RunState, reports: Reports, split: list[Group], summary: str, evidence: list[str]
) -> Verdict:
    ranks = sorted(rank for group in split for rank in group.ranks)
    first = reports[split[0].ranks[0]]
    return finding(
        state,
        "suspect",
        "data-coverage",
        ranks,
        summary,
        evidence=evidence,
        fixes=[data_parallel_fix(state, first)],
        confidence="likely",
        where=first.lines.loader or first.lines.forward,
        stage="first_forward",
    )


def _are_replicas(state: RunState, reports: Reports, group: Group) -> bool:
    """Then what they add up is a statistic, whose size may equal the batch's by chance."""
    report = reports.get(group.ranks[0])
    replicas = state.groups.get(report.replicas) if report and report.wrapper else None
    return replicas is not None and set(group.ranks) <= set(replicas.ranks)


def _draw_differently(state: RunState, ranks: tuple[int, ...], streams: bool = False) -> bool:
    """A stream is known by its contents, of which each stage of a pipeline may load its part."""
    for drawn in epochs_of(state):
        own = {rank: drawn[rank] for rank in ranks if rank in drawn and drawn[rank].head}
        streamed = any(epoch.loader.dataset is None for epoch in own.values())
        if len(own) < len(ranks) or (streamed and not streams):
            continue
        if len({epoch.head[:8] for epoch in own.values()}) > 1:
            return True
    return False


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
    kinds = (TensorParallel, SummedActivations, Microbatches)
    return in_part or any(isinstance(note, kinds) for rank in state.ranks for note in rank.notes)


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
            "`rank`, and the number of replicas as `num_replicas` (0 and 1 if there is only one), "
            "and the same seed on every rank"
        )
    if any(is_prepared(first_of(drawn).loader) for drawn in epochs_of(state)):
        choose += ", and do not pass it through accelerator.prepare()"
    return f"{choose}: ranks that split one model must keep the same batch."
