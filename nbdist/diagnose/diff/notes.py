"""Says what a comparison has covered and how closely, and what it could not."""

from collections.abc import Iterator

from nbdist.common.wording import joined, name_ranks
from nbdist.diagnose.diff.result import Diff, Parting
from nbdist.diagnose.diff.steps import DATA, LOSS, MEASURES, NORM, StepComparison
from nbdist.state import RunState

_PARTS = {
    "command": "arguments, configs and versions",
    "environment": "environment",
    "model": "model",
    "optimizer": "optimizer",
}


def parting_sentence(diff: Diff) -> str:
    """For runs that part."""
    place = diff.first_step, diff.ranks
    measures = joined([p.measure for p in diff.partings if (p.step, p.ranks) == place])
    ranks = f" on {name_ranks(diff.ranks)}" if diff.ranks else ""
    return f"The runs part at step {diff.first_step:,}{ranks}, in their {measures}"


def setup_notes(a: RunState, b: RunState) -> Iterator[str]:
    for label, run, other in (("A", a, b), ("B", b, a)):
        unknown = [_PARTS[s] for s in _PARTS if s in other.settings and s not in run.settings]
        if other.sources and not run.sources:
            unknown.append("code")
        if unknown:
            yield f"Not compared, since {label} did not get as far: {', '.join(unknown)}."


def step_notes(steps: StepComparison, partings: list[Parting]) -> Iterator[str]:
    for label, run in (("A", steps.a), ("B", steps.b)):
        if run.resumed_at:
            yield f"{label} resumed after step {run.resumed_at:,}, and its steps count from there."
    if not steps.steps:
        yield "The runs have no optimizer step in common, so no curves were compared."
        return
    yield _coverage(steps)
    if not steps.by_rank:
        yield (
            "The numbers of ranks or micro-batches differ, so the global batch and the means over "
            "the ranks were compared, and not each rank's own."
        )
    if not steps.norms_comparable:
        yield "Gradient norms were not compared, since the runs shard their gradients differently."
    unread = [m for m in (DATA, *MEASURES) if m not in steps.compared]
    if unread := [m for m in unread if m != NORM or steps.norms_comparable]:
        yield f"Not compared, since one of the runs has no readings: {', '.join(unread)}."
    yield from _on_the_loss(steps, {parting.measure: parting for parting in partings})
    if partings and (first := partings[0]).agreed_at and first.agreed_at < first.step - 1:
        yield (
            f"They may part as early as step {first.agreed_at + 1:,}: the steps from there to "
            f"{first.step - 1:,} have no {first.measure} on record in both runs."
        )


def _coverage(steps: StepComparison) -> str:
    first, last = steps.steps[0], steps.steps[-1]
    span = f"steps {first:,} to {last:,}"
    if first == last:
        span = f"step {first:,}"
    elif len(steps.steps) <= last - first:
        span = f"{len(steps.steps):,} of the {span}"
    within = ", ".join(f"{m} within {100 * steps.tolerance(m):g}%" for m in MEASURES)
    reason = " (for 16-bit floats or TF32)" if steps.rough else ""
    return f"Compared {span}. Equal means the same data, and {within}{reason}."


def _on_the_loss(steps: StepComparison, partings: dict[str, Parting]) -> Iterator[str]:
    loss, data = partings.get(LOSS), partings.get(DATA)
    if steps.first_inexact and (loss is None or steps.first_inexact < loss.step):
        yield (
            f"The losses differ within that tolerance from step {steps.first_inexact:,} on, as "
            "they would from rounding or from a small change."
        )
    if loss and data and data.step <= loss.step:
        yield f"From step {data.step:,} on, the losses are of different data."


def far_apart_sentence(steps: StepComparison) -> str | None:
    for step, ours, theirs in steps.far_apart():
        return f"The mean losses are first far apart at step {step:,}: {ours:.4g} and {theirs:.4g}."
    return None
