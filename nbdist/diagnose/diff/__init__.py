"""Compares two runs: how they were set up, where their steps part, and how they ended."""

from collections.abc import Iterator

from nbdist.common.wording import counted
from nbdist.diagnose.diff.likelihood import by_likelihood
from nbdist.diagnose.diff.notes import far_apart_sentence, setup_notes, step_notes
from nbdist.diagnose.diff.result import Diff, Difference, Parting
from nbdist.diagnose.diff.setup import SetupComparison
from nbdist.diagnose.diff.steps import MEASURES, StepComparison
from nbdist.state import RunState

__all__ = ["Diff", "Difference", "Parting", "diff_runs"]

LARGEST_CHOSEN_SEED = 2**32  # torch's own, for a script that sets none, has 64 bits


def diff_runs(a: RunState, b: RunState) -> Diff:
    steps = StepComparison(a, b)
    partings = steps.partings()
    found = [*SetupComparison(a, b).differences(), *_batch_difference(steps)]
    causes = [difference for difference in found if _may_matter(difference, steps, partings)]
    far_apart = far_apart_sentence(steps)
    code = "\n".join([*a.sources.values(), *b.sources.values()])
    return Diff(
        by_likelihood(causes, partings, code),
        [*map(_as_difference, partings), *_endings(a, b, steps)],
        partings,
        far_apart,
        [*filter(None, [far_apart]), *step_notes(steps, partings), *setup_notes(a, b)],
        (_described(a, steps.a.last), _described(b, steps.b.last)),
        {measure: (steps.a.curve(measure), steps.b.curve(measure)) for measure in MEASURES},
    )


def _batch_difference(steps: StepComparison) -> Iterator[Difference]:
    ours, theirs = steps.a.global_batch(), steps.b.global_batch()
    if ours and theirs and ours != theirs:
        yield Difference("data", "global batch", f"{ours:,}", f"{theirs:,}")


def _may_matter(difference: Difference, steps: StepComparison, partings: list[Parting]) -> bool:
    if difference.what == "torch: seed" and not partings:
        seeds = (difference.a or "", difference.b or "")
        return any(len(seed) <= len(str(LARGEST_CHOSEN_SEED)) for seed in seeds)
    if difference.what in ("model: initial weights", "data: inputs"):
        return steps.a.resumed_at == steps.b.resumed_at
    return True


def _as_difference(parting: Parting) -> Difference:
    name = ", ".join([f"step {parting.step}", *(f"rank {rank}" for rank in parting.ranks[:1])])
    return Difference(parting.measure, name, parting.a, parting.b)


def _endings(a: RunState, b: RunState, steps: StepComparison) -> Iterator[Difference]:
    """A run that goes on, or was stopped, differs only once it has passed the other's end."""
    ours, theirs = steps.a.last, steps.b.last
    if steps.a.resumed_at != steps.b.resumed_at:
        yield Difference(
            "run", "first step", *(f"{r.resumed_at + 1:,}" for r in (steps.a, steps.b))
        )
    a_ended, b_ended = _has_ended(a), _has_ended(b)
    if not ((a_ended and (b_ended or theirs > ours)) or (b_ended and ours > theirs)):
        return
    if ours != theirs:
        yield Difference("run", "last step", f"{ours:,}", f"{theirs:,}")
    if _outcome(a) != _outcome(b):
        yield Difference("run", "outcome", _outcome(a), _outcome(b))


def _has_ended(state: RunState) -> bool:
    """A recording that is cut off counts as stopped, with a verdict that says so."""
    stopped_badly = state.stopped and _outcome(state) != "ok"
    return stopped_badly or state.status in ("finished", "failed", "hung")


def _outcome(state: RunState) -> str:
    if state.verdict is None or state.verdict.outcome == "ok":
        return "ok"
    return f"{state.verdict.outcome}: {state.verdict.cause}"


def _described(state: RunState, last_step: int) -> str:
    progress = f"after step {last_step:,}" if last_step else "before its first step"
    ranks = counted(len(state.ranks), "rank")
    line = f"{state.title} · {ranks} on {state.device} · {state.status} {progress}"
    if state.verdict is None or state.verdict.outcome == "ok":
        return line
    return f"{line} · {state.verdict.summary}"
