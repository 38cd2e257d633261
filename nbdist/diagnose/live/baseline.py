"""Compares a run with the same script on one rank."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from nbdist.diagnose.live.silent.non_finite import non_finite_origins
from nbdist.protocol.events import StageEnded
from nbdist.protocol.verdict import Verdict
from nbdist.state import RunState

SUSPECT_STEPS = 10  # other silent faults than a NaN show within these
TELLING_RATIO = 10  # a loss differs with the batch; by this much, it differs for another reason

_ONLY_AMONG_PEERS = ("init_process_group", "distribute")  # scripts skip these on one rank


@dataclass(frozen=True)
class Reference:
    """How far the first rank at fault got."""

    rank: int
    stages: list[StageEnded]
    position: str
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
    return Reference(rank.rank, list(rank.stages), verdict.stage or rank.position, step)


def baseline_evidence(
    reference: Reference, verdict: Verdict, single: RunState, its_verdict: Verdict
) -> list[str]:
    stages = single.ranks[0].stages
    return [
        _outcome(reference, verdict, single, its_verdict),
        *_first_difference(reference, stages, _is_same(verdict, its_verdict)),
    ]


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


def _first_difference(reference: Reference, single: list[StageEnded], same: bool) -> Iterator[str]:
    who, unmatched = f"rank {reference.rank}", list(single)
    for stage in reference.stages:
        twin = next((other for other in unmatched if other.stage == stage.stage), None)
        if twin is None and stage.stage in _ONLY_AMONG_PEERS:
            wrapper = ""
            if stage.wrapper:
                wrapper = f" ({stage.facts['wrapper']})"
            yield f"One rank alone does not use {stage.stage}{wrapper}"
        elif twin is None:
            yield f"The runs first differ at {stage.stage}, which only {who} completes"
            return
        elif facts := differing_facts(stage, twin):
            yield f"The runs first differ at {stage.stage}"
            yield from (f"{name}: {ours} on {who}, but {its} alone" for name, ours, its in facts)
            return
        else:
            unmatched.remove(twin)
    if same:
        return
    if unmatched:
        yield (
            f"The runs first differ at {unmatched[0].stage}, which {who} does not complete; "
            "the facts of all earlier stages agree"
        )
    else:
        yield "The facts of all stages agree"


def differing_facts(ours: StageEnded, theirs: StageEnded) -> list[tuple[str, str, str]]:
    """Each one's name, and how it reads in the two runs."""
    return [
        (name, ours.facts[name], theirs.facts[name])
        for name, value in ours.comparable.items()
        if name in theirs.comparable and _differs(value, theirs.comparable[name])
    ]


def _differs(ours: str | float, theirs: str | float) -> bool:
    if isinstance(ours, str) or isinstance(theirs, str):
        return ours != theirs
    return _far_apart(ours, theirs)


def _far_apart(ours: float, theirs: float) -> bool:
    if not (math.isfinite(ours) and math.isfinite(theirs)):
        return math.isfinite(ours) or math.isfinite(theirs)
    low, high = sorted((abs(ours), abs(theirs)))
    return high > TELLING_RATIO * low
