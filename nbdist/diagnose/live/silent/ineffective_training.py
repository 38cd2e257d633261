"""Work that comes to nothing: ranks that train alone, repeated batches, weights left behind."""

from nbdist.common.grouping import group_by_value
from nbdist.common.wording import listed, name_ranks
from nbdist.diagnose.live.findings import finding
from nbdist.diagnose.live.silent.overlap import deals_out_repeats
from nbdist.diagnose.live.silent.replicas import Reports, replica_sets, step_stage
from nbdist.diagnose.live.silent.shared_batches import data_parallel_fix, splits_the_model
from nbdist.protocol.silent import BatchFingerprint, FirstSteps, NonFinite, UnupdatedParameters
from nbdist.protocol.verdict import Verdict
from nbdist.state import RunState


def lone_verdict(state: RunState, reports: Reports) -> Verdict | None:
    ranks = [rank for rank, report in reports.items() if report.updates and not report.tunes_inputs]
    if len(ranks) < 2 or any(report.joined or report.wrapper for report in reports.values()):
        return None
    first = reports[ranks[0]]
    wrap = "wrap the model in DistributedDataParallel, or pass it through accelerator.prepare()"
    if any(len(group.ranks) > 1 and group.backend for group in state.groups.values()):
        because = "they have a process group, but no wrapper or collective averages their gradients"
        fixes = [f"After init_process_group, {wrap}."]
    else:
        because = "no process group joins them"
        fixes = [f"Call torch.distributed.init_process_group(), and {wrap}."]
    if "distribute" in state.ranks[ranks[0]].completed:
        because = "the model is wrapped for a group of one rank"
        fixes = ["Give the wrapper a group that holds all the ranks."]
    count = len(first.updates)
    return finding(
        state,
        "suspect",
        "not-distributed",
        ranks,
        f"{name_ranks(ranks)} each train a model of their own: {because}.",
        evidence=[f"No gradient, weight or activation passed between ranks {_within(count)}"],
        fixes=fixes,
        where=first.lines.step or first.lines.backward,
        stage=step_stage(first),
    )


def _within(steps: int) -> str:
    if steps == 1:
        return "in the first step"
    return f"in the first {steps} steps"


def duplicates_verdict(state: RunState, reports: Reports) -> Verdict | None:
    camps = [camp for replicas in replica_sets(reports) for camp in _fed_alike(replicas)]
    if not camps or deals_out_repeats(state):
        return None
    ranks = sorted(rank for camp in camps for rank in camp)
    first = reports[ranks[0]]
    feeds, lines = _telling(first.feeds), first.lines
    equal = []
    if feeds[0].inputs is not None:
        equal.append("inputs")
    if not feeds[0].random:
        equal.append("loss")
    if len(first.feeds) == 1:
        count = "the first backward"
    else:
        count = f"{len(feeds)} backwards in a row"
    evidence = [f"The same {' and '.join(equal) or 'loss'}, bit for bit, before {count}"]
    if lines.loader is not None:
        evidence.append(f"The DataLoader made at {lines.loader} draws with a {first.sampler}")
    summary = f"{listed(list(map(name_ranks, camps)))} are fed identical batches"
    if len(camps) > 1:
        summary += ", each set its own"
    return finding(
        state,
        "suspect",
        "duplicate-data",
        ranks,
        f"{summary}, so all but one add nothing.",
        evidence=evidence,
        fixes=[_sharding_fix(state, first)],
        where=lines.loader or lines.forward or lines.backward,
        stage="first_forward" if lines.forward else "first_backward",
    )


def _fed_alike(reports: Reports) -> list[list[int]]:
    fed = {r: report for r, report in reports.items() if report.feeds and not report.shares_batch}
    if len(fed) < 2 or not any(report.replicas for report in fed.values()):
        return []
    count = min(len(report.feeds) for report in fed.values())
    marks = {rank: _marks(_telling(report.feeds[:count])) for rank, report in fed.items()}
    return [ranks for mark, ranks in group_by_value(marks).items() if mark and len(ranks) > 1]


def _telling(feeds: tuple[BatchFingerprint, ...]) -> tuple[BatchFingerprint, ...]:
    """The first few may be a warm-up on a dummy batch."""
    return feeds[len(feeds) // 3 :]


def _marks(feeds: tuple[BatchFingerprint, ...]) -> tuple[object, ...]:
    """What is equal on ranks with the same batches. The loss stands in for the targets."""
    inputs = tuple(feed.inputs for feed in feeds)
    varied = len(set(inputs)) > 1 or len(inputs) == 1
    if None not in inputs and all(feed.random for feed in feeds):
        if varied:
            return inputs  # dropout may differ by rank, and the loss with it
        if None not in (targets := tuple(feed.targets for feed in feeds)):
            return inputs + targets  # a fixed input may be a grid, with the data in the targets
    losses = tuple(feed.loss for feed in feeds)
    if None in inputs and (None in losses or not any(losses)):
        return ()
    return inputs + losses


def _sharding_fix(state: RunState, report: FirstSteps) -> str:
    if splits_the_model(state, report):
        return data_parallel_fix(state, report)
    loader = report.lines.loader
    if loader is None:
        return (
            "Give each rank its own share of the data: index it with [rank::world_size], or add "
            "the rank to the seed that draws it."
        )
    if "Distributed" in report.sampler:
        return (
            f"Leave `rank` and `num_replicas` out of the {report.sampler} for {loader}, so that "
            "it takes each rank's own from the process group."
        )
    if "Infinite" in report.sampler:  # torch's, for an iterable dataset
        return (
            f"Have the iterable dataset of {loader} yield only every world_size-th item, from the "
            "rank on. With several workers, shard that again by `get_worker_info()`."
        )
    return (
        f"Give the DataLoader at {loader} `sampler=DistributedSampler(dataset)` in place of "
        "`shuffle`, and call sampler.set_epoch(epoch); or pass it through accelerator.prepare()."
    )


def neglect_verdict(state: RunState, reports: Reports, known: Verdict | None) -> Verdict | None:
    found = {rank: report.neglect for rank, report in reports.items() if report.neglect}
    if not found:
        return None
    ranks = sorted(found)
    neglect, report = found[ranks[0]], reports[ranks[0]]
    if neglect.reason == "never stepped" and (known or _scaler_may_skip(state)):
        return None
    because, fix = _explained(neglect)
    about_steps = neglect.reason == "no gradients"
    if neglect.count == neglect.total:
        which, verb = "None", "is ever"
    elif neglect.count == 1:
        which, verb = "1", "is never"
    else:
        which, verb = f"{neglect.count:,}", "are never"
    where = report.lines.step
    if neglect.optimizer and not about_steps:
        where = neglect.optimizer
    return finding(
        state,
        "suspect",
        "optimizer-detached",
        ranks,
        f"{which} of the {neglect.total:,} tensors that get gradients {verb} updated: {because}.",
        evidence=[f"Unchanged on {name_ranks(ranks)}: {listed(neglect.names, neglect.count)}"],
        fixes=[fix],
        confidence="likely" if neglect.reason == "never stepped" else "proven",
        where=where,
        stage=step_stage(report),
    )


def _scaler_may_skip(state: RunState) -> bool:
    return any(rank.noted(NonFinite) for rank in state.ranks)


def _explained(neglect: UnupdatedParameters) -> tuple[str, str]:
    if neglect.optimizer:
        optimizer = f"the optimizer made at {neglect.optimizer}"
    else:
        optimizer = "the optimizer"
    stages = {"lora_wrap": "the adapter is added", "distribute": "the model is wrapped"}
    later = " and ".join(dict.fromkeys(stages[stage] for stage in neglect.later_stages))
    match neglect.reason:
        case "never stepped":
            return f"{optimizer} never stepped", "Call its step() after backward."
        case "no gradients":
            because = f"{optimizer} finds no gradient when it steps"
            return because, "Call zero_grad() after step(), not between backward() and step()."
    if neglect.reason == "stale" or "lora_wrap" in neglect.later_stages:
        return (
            f"{optimizer} holds the parameters that the model had then",
            f"Make the optimizer after {later or 'layers are added or replaced'}.",
        )
    them = "it" if neglect.count == 1 else "them"
    return (
        f"{optimizer} does not hold {them}",
        f"Give it {neglect.names[0]} and the rest, once the model has all its layers; freeze what "
        "should not learn with requires_grad_(False).",
    )
