"""Compares a run with the same script on one rank."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from nbdist.diagnose.diff import Diff, diff_runs
from nbdist.diagnose.diff.notes import parting_sentence
from nbdist.diagnose.live.silent.non_finite import non_finite_origins
from nbdist.protocol.verdict import Verdict
from nbdist.state import RunState

SUSPECT_STEPS = 10  # other silent faults than a NaN show within these
MOST_DIFFERENCES = 8

_OF_TRAINING = ("model", "optimizer", "data", "torch")
_ONLY_AMONG_PEERS = ("init_process_group", "distribute")  # scripts skip these on one rank


@dataclass(frozen=True)
class Reference:
    """How far the first rank at fault got."""

    rank: int
    stages: list[str]
    step: int  # the optimizer step that a baseline must complete to be past that point


def reference_of(state: RunState, verdict: Verdict) -> Reference:
    rank = state.ranks[0]
    if verdict.ranks:
        rank = state.ranks[verdict.ranks[0]]
    step = rank.step + 1
    if verdict.outcome in ("ok", "suspect"):
        born = non_finite_origins(state).get(rank.rank)
        if born:
            step = born.step + 1
        else:
            step = min(rank.step, SUSPECT_STEPS)
    return Reference(rank.rank, rank.completed, step)


def baseline_evidence(
    reference: Reference, verdict: Verdict, several: RunState, single: RunState, its: Verdict
) -> list[str]:
    evidence = [_outcome(reference, verdict, single, its)]
    if not _is_same(verdict, its):
        evidence += _differences(diff_runs(several, single), len(several.ranks))
        evidence += _first_other_stage(reference, single.ranks[0].completed)
    return evidence


def _is_same(verdict: Verdict, other: Verdict) -> bool:
    same_place = (verdict.cause, verdict.location) == (other.cause, other.location)
    return verdict.outcome != "ok" and same_place


def _outcome(reference: Reference, verdict: Verdict, single: RunState, its: Verdict) -> str:
    if _is_same(verdict, its):
        return "One rank alone fails in the same way, so running on several is not the cause"
    if its.outcome != "ok":
        where = f" at {its.stage}" if its.stage else ""
        return f"One rank alone fails in another way{where}: {its.summary}"
    rank = single.ranks[0]
    if rank.phase == "finished":
        return "One rank alone runs to the end, and nothing looks wrong"
    if rank.step:
        reached = f"step {rank.step}"
    else:
        reached = rank.completed[-1]
    return f"One rank alone completes {reached}, and nothing looks wrong"


def _differences(diff: Diff, ranks: int) -> Iterator[str]:
    """The command and the code are the same, and the sandbox sets variables of its own."""
    found = [d for d in diff.causes if d.section in _OF_TRAINING]
    for difference in found[:MOST_DIFFERENCES]:
        yield f"{difference.what}: {difference.a} on {ranks} ranks, but {difference.b} alone"
    if diff.partings:
        yield parting_sentence(diff)
    if diff.far_apart:
        yield diff.far_apart.removesuffix(".")


def _first_other_stage(reference: Reference, alone: list[str]) -> Iterator[str]:
    ours, its = Counter(reference.stages), Counter(alone)
    for stage in ours - its:
        if stage not in _ONLY_AMONG_PEERS:
            yield f"Only rank {reference.rank} completes {stage}"
            return
    for stage in list(its - ours)[:1]:
        yield f"Rank {reference.rank} does not complete {stage}"
