"""Replicas that part after the first steps, and what made them part."""

from collections.abc import Iterator

from msgspec.structs import replace

from nbdist.common.grouping import group_by_value
from nbdist.common.wording import at, listed, name_ranks
from nbdist.diagnose.live.findings import finding
from nbdist.diagnose.live.silent.divergence import (
    CAUSE,
    CLIP_TOGETHER,
    MAX_CAMPS,
    STEP_TOGETHER,
    SYNC_DIST,
    Reason,
    whose_weights_differ,
    why_skipped,
    why_unaveraged,
)
from nbdist.diagnose.live.silent.replicas import (
    Reports,
    first_steps_reports,
    is_a_sweep,
    is_one_job,
    may_yet_average,
)
from nbdist.diagnose.shared.minority import minority
from nbdist.protocol.silent import FirstSteps
from nbdist.protocol.steps import Change, FinalWeights
from nbdist.protocol.verdict import Confidence, Verdict
from nbdist.state import RunState
from nbdist.state.replicas import Replica

Replicas = dict[int, Replica]

RECENT = 1000  # steps; the sample comes round to any tensor within them

_SAME_EDITS = (
    "Change weights in the same way on every rank, or broadcast them afterwards. To evaluate or "
    "save other weights on one rank, use a copy of the model."
)


def late_divergence_verdicts(state: RunState) -> Iterator[Verdict]:
    reports = _comparable(state)
    if not reports:
        return
    for replicas in state.steps.replicas.differences.values():
        if replicas.keys() <= reports.keys():
            yield _verdict(state, replicas, reports[min(replicas)])
    for finals in _final_weights(state):
        if verdict := _final_verdict(state, finals, reports):
            yield verdict


def _comparable(state: RunState) -> Reports:
    reports = first_steps_reports(state)
    averaged = any(report.averages_weights for report in reports.values())
    if averaged or may_yet_average(state, reports) or not is_one_job(state):
        return {}
    return reports


def _verdict(state: RunState, replicas: Replicas, report: FirstSteps) -> Verdict:
    first = replicas[min(replicas)]
    reasons = (explain(replicas, report) for explain in _EXPLANATIONS)
    reason = next(filter(None, reasons), None)
    confidence: Confidence = "proven" if reason else "likely"
    reason = reason or Reason(
        "something other than the averaged gradients changed them",
        _SAME_EDITS,
        report.lines.editing,
    )
    odd = minority({rank: replica.value for rank, replica in replicas.items()})
    ranks = odd or reason.strays or sorted(replicas)
    if first.reading.weights is None:
        what = "the ranks train their shards of one model at different rates from"
    else:
        what = f"{whose_weights_differ(ranks, sorted(replicas))} after"
    evidence = list(reason.evidence)
    if equal_at := state.steps.replicas.weights_equal_at.get(first.reading.group):
        evidence.append(f"The sampled weights were equal after every step up to {equal_at:,}")
    return finding(
        state,
        "suspect",
        CAUSE,
        ranks,
        f"{what} step {first.record.step:,}, because {reason.because}.",
        evidence=evidence,
        fixes=[reason.fix],
        confidence=confidence,
        where=reason.where or report.lines.step,
        stage="training",
    )


def _recent(replica: Replica, *kinds: str) -> Change | None:
    recent = (c for c in replica.changes if c.step > replica.record.step - RECENT)
    return max((c for c in recent if c.kind in kinds), key=lambda c: c.step, default=None)


def _skipped_step(replicas: Replicas, report: FirstSteps) -> Reason | None:
    return why_skipped(report, {rank: one.record.backwards for rank, one in replicas.items()})


def _other_rates(replicas: Replicas, report: FirstSteps) -> Reason | None:
    rates = group_by_value({rank: replica.record.lr for rank, replica in replicas.items()})
    if len(rates) < 2 or None in rates:
        return None
    shown = list(rates.items())[:MAX_CAMPS]
    evidence = tuple(f"{name_ranks(ranks)}: lr={rate:.6g}" for rate, ranks in shown)
    because = "the learning rate differs between ranks"
    told = {rank: c for rank, r in replicas.items() if (c := _recent(r, "plateau"))}
    if told and len(told) == len(replicas):
        where = told[min(told)].where
        return Reason(
            f"{because}: each gives ReduceLROnPlateau a metric of its own",
            f"Average the validation loss over the ranks with all_reduce before scheduler.step()"
            f"{at(where)}, so that every rank lowers the learning rate at the same time. "
            + SYNC_DIST,
            where,
            evidence=evidence,
        )
    lines = report.lines
    return Reason(
        because,
        "Step the scheduler, or set the learning rate, on every rank. If that depends on a metric, "
        "all_reduce or broadcast the metric first.",
        next((change.where for change in told.values()), lines.tuning or lines.retuning),
        sorted(told),
        evidence,
    )


def _unaveraged(replicas: Replicas, report: FirstSteps) -> Reason | None:
    strays = [rank for rank, replica in replicas.items() if not replica.reading.averaged]
    if not strays:
        return None
    bypass = _recent(replicas[strays[0]], "bypass")
    lines = replace(report.lines, bypass=bypass and bypass.where)
    return why_unaveraged(replace(report, lines=lines), strays)


def _other_gradients(replicas: Replicas, report: FirstSteps) -> Reason | None:
    changes = {rank: _recent(replica, "cleared") for rank, replica in replicas.items()}
    cleared = {r: c for r, c in changes.items() if c and c.step == replicas[r].record.step}
    if 0 < len(cleared) < len(replicas):
        because = f"{name_ranks(cleared)} cleared the gradients that the others stepped on"
        return Reason(because, STEP_TOGETHER, cleared[min(cleared)].where, sorted(cleared))
    clipping = [rank for rank, replica in replicas.items() if replica.reading.clipped]
    if 0 < len(clipping) < len(replicas):
        because = f"only {name_ranks(clipping)} clipped the gradients"
        return Reason(because, CLIP_TOGETHER, report.lines.editing, clipping)
    return None


def _reloaded(replicas: Replicas, _: FirstSteps) -> Reason | None:
    loads = {r: c for r, one in replicas.items() if (c := _recent(one, "load", "optimizer load"))}
    if not loads:
        return None
    latest = max(change.step for change in loads.values())
    strays = [rank for rank, change in loads.items() if change.step == latest]
    change = loads[strays[0]]
    just_now = latest == replicas[strays[0]].record.step
    if len(strays) == len(replicas) and not just_now:
        return None
    what = "weights" if change.kind == "load" else "the optimizer's state"
    if len(strays) == len(replicas):
        because = f"the ranks loaded {what} that were not the same before step {latest:,}"
    else:
        because = f"only {name_ranks(strays)} loaded {what} before step {latest:,}"
    fix = (
        f"Load the same {what.removeprefix('the ')} on every rank{at(change.where)}, or broadcast "
        "from the rank that loads. If it is only for an evaluation, load into a copy of the model."
    )
    return Reason(because, fix, change.where, strays)


def _newly_trainable(replicas: Replicas, report: FirstSteps) -> Reason | None:
    change = next(filter(None, (_recent(r, "unfrozen", "added") for r in replicas.values())), None)
    if change is None or not report.wrapper:
        return None
    what = change.name or "a new group of parameters"
    return Reason(
        f"{what} became trainable after the model was wrapped, and {report.wrapper} averages only "
        "the gradients of what was trainable then",
        f"Wrap the model in {report.wrapper} again after you unfreeze or add parameters. Or leave "
        "them trainable from the start, with a learning rate of 0 until they should learn.",
        report.lines.addition or change.where,
    )


_EXPLANATIONS = (
    _skipped_step,
    _other_rates,
    _unaveraged,
    _other_gradients,
    _reloaded,
    _newly_trainable,
)


def _final_weights(state: RunState) -> Iterator[dict[int, FinalWeights]]:
    finals = {rank: own.final for rank, own in state.steps.ranks.items() if own.final}
    same_update = group_by_value({rank: (f.group, f.update) for rank, f in finals.items()})
    for (group, _), ranks in same_update.items():
        if len(ranks) > 1 and group not in state.steps.replicas.differences:
            yield {rank: finals[rank] for rank in sorted(ranks)}


def _final_verdict(
    state: RunState, finals: dict[int, FinalWeights], reports: Reports
) -> Verdict | None:
    first = finals[min(finals)]
    shared = [name for name in first.checksums if all(name in f.checksums for f in finals.values())]
    names = [name for name in shared if len({f.checksums[name] for f in finals.values()}) > 1]
    if not names or min(finals) not in reports:
        return None
    values = {rank: tuple(f.checksums[name] for name in names) for rank, f in finals.items()}
    lines = reports[min(finals)].lines
    return finding(
        state,
        "suspect",
        CAUSE,
        minority(values) or sorted(finals),
        "the replicas' weights differ at the end of the run, in a part that no step's sample had.",
        evidence=[f"{len(names):,} of {len(shared):,} trained tensors differ: {listed(names)}"],
        fixes=[_SAME_EDITS],
        confidence="likely",
        where=lines.editing or lines.step,
        stage="training",
    )


def replicas_checked(state: RunState) -> Iterator[str]:
    reports = first_steps_reports(state)
    if len(reports) < 2 or is_a_sweep(reports):
        return
    matcher = state.steps.replicas
    first = min(len(report.updates) for report in reports.values())
    if any(report.averages_weights for report in reports.values()):
        yield "Not checked: equal replicas, since the script averages or sends weights itself"
        return
    if first and all(report.names for report in reports.values()):
        yield f"Replicas were compared in full after steps 1 to {first}"
    elif not matcher.weights_equal_at:
        yield "Not checked: equal replicas, since the ranks do not hold the same weights"
    if step := max(matcher.weights_equal_at.values(), default=0):
        yield f"A sample of the replicas' weights was compared after each later step up to {step:,}"
        if any(_final_weights(state)):
            yield "Replicas were compared in full at the end"
    if step := max(matcher.rates_equal_at.values(), default=0):
        yield f"The learning rates of the model's shards were compared up to step {step:,}"
