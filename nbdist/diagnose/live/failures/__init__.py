"""Verdicts on ranks that raised or died: which rank is the cause, and why.

`blame` finds the culprits, the first of `rules.RULES` that has something to say explains each,
and `verdicts` folds the explanations that are one.
"""

import signal

import msgspec

from nbdist.common.wording import at, name_ranks
from nbdist.diagnose.live.failures import blame, environment, files, replicas
from nbdist.diagnose.live.failures.case import Case, text_of
from nbdist.diagnose.live.failures.rendezvous import rendezvous_verdict
from nbdist.diagnose.live.failures.verdicts import verdict_on
from nbdist.diagnose.live.findings import finding
from nbdist.diagnose.live.guard import attempt
from nbdist.diagnose.live.hangs import absence_verdict, whereabouts
from nbdist.diagnose.live.mismatches import first_mismatch, mismatch_verdict
from nbdist.diagnose.live.pipelines import short_batch_verdict
from nbdist.diagnose.live.waits import left_unmatched
from nbdist.protocol.events import Unwinding
from nbdist.protocol.evidence import WaitingOnDeadThread
from nbdist.protocol.verdict import Verdict
from nbdist.state import RunState

__all__ = ["failure_verdict", "refined", "suspicions"]

_STANDSTILLS = ("collective-mismatch", "collective-timeout", "rendezvous-failed")


def failure_verdict(state: RunState) -> Verdict | None:
    """The verdict on a run in which a rank has failed, or is certain to."""
    if doomed := rendezvous_verdict(state) or environment.one_sided_debugging(state):
        return doomed
    cases = blame.culprits(state)
    if not state.failed_ranks:
        stranded = [
            rank.rank for rank in state.ranks if rank.busy and rank.noted(WaitingOnDeadThread)
        ]
        cases += blame.dead_threads(state, stranded)
        if not cases:
            return None
        return verdict_on(state, cases, "hung")
    pairing = first_mismatch(state)
    if short := short_batch_verdict(state, pairing):
        return short
    if pairing:
        own = [case for case in cases if not _failed_in_transport(case)]
        unwound = any(
            n.call == pairing.get(c.rank.rank) for c in own for n in c.rank.noted(Unwinding)
        )
        if not own or not (unwound or own[0] is cases[0]):
            return mismatch_verdict(state, pairing, "failed")
        cases = own
    if not cases:
        return replicas.behind(state, _victims(state))
    return replicas.behind(state, _after_dead_threads(state, cases))


def refined(state: RunState, verdict: Verdict) -> Verdict:
    """Name what lies behind a hang or a mismatch, if the probes have seen it."""
    if verdict.cause in _STANDSTILLS and verdict.outcome != "suspect":
        cases = [*blame.dead_threads(state, verdict.ranks), *blame.swallowed(state, verdict.ranks)]
        if cases:
            found = verdict_on(state, cases, verdict.outcome)
            verdict = msgspec.structs.replace(found, evidence=[*found.evidence, verdict.summary])
        elif raced := files.split_by_a_check(state, verdict):
            verdict = raced
        elif verdict.cause == "collective-mismatch":
            verdict = _with_caught_error(state, verdict)
    if verdict.cause in ("collective-mismatch", "replicas-diverged"):
        verdict = replicas.behind(state, verdict)
    return environment.with_differences(state, verdict)


def _with_caught_error(state: RunState, verdict: Verdict) -> Verdict:
    """The script meant to survive the error, so the fault is that one rank skipped alone."""
    for rank in (state.ranks[index] for index in verdict.ranks):
        note = blame.caught_alone(state, rank)
        if note is not None and note.last is not None:
            case = Case(state, rank, note.error, note.position)
            caught = f"Before that, rank {rank.rank} caught an error raised{at(case.where)}"
            fix = (
                f"If the handler{at(note.handler)} skips a step, all ranks must skip it: "
                "all_reduce a flag before the backward, or let the error end the run."
            )
            evidence = [*verdict.evidence, f"{caught}: {case.headline}"]
            return msgspec.structs.replace(verdict, evidence=evidence, fixes=[fix, *verdict.fixes])
    return verdict


def suspicions(state: RunState) -> list[Verdict | None]:
    """What the probes have seen go wrong in a run that goes on."""
    return [
        attempt(_thread_died, state),
        attempt(replicas.different_models, state, "suspect", symptom=False),
        attempt(environment.harmful_difference, state),
    ]


def _thread_died(state: RunState) -> Verdict | None:
    cases = list(blame.dead_threads(state, [rank.rank for rank in state.ranks]))
    if not cases:
        return None
    return verdict_on(state, cases, "suspect")


def _failed_in_transport(case: Case) -> bool:
    """When paired calls differ, gloo aborts or raises, or torch chokes on the result."""
    if case.error is not None:
        return case.passes("/distributed_c10d.py") or "gloo/" in case.error.message
    return case.rank.exit is not None and case.rank.exit.code == -signal.SIGABRT


def _after_dead_threads(state: RunState, cases: list[Case]) -> Verdict:
    """A plain error that follows a thread's death most likely comes of the work left undone."""
    verdict = verdict_on(state, cases, "failed")
    threads = list(blame.dead_threads(state, verdict.ranks))
    if verdict.cause != "user-error" or not threads:
        return verdict
    first = verdict_on(state, threads, "failed")
    later = msgspec.structs.replace(verdict, also=[])
    return msgspec.structs.replace(first, confidence="likely", also=[later, *verdict.also])


def _victims(state: RunState) -> Verdict:
    """Every rank that failed only lost a peer."""
    for wait in left_unmatched(state):
        if absent := [rank for rank in wait.missing if rank not in state.failed_ranks]:
            return absence_verdict(state, wait, absent, "failed")
    first = state.ranks[state.failed_ranks[0]]
    said = []
    if first.failure:
        said = [text_of(first.failure.error)[:300]]
    return finding(
        state,
        "failed",
        "insufficient-evidence",
        [],
        f"{name_ranks(state.failed_ranks)} lost the connection to a peer, "
        "but no rank failed first.",
        evidence=[*said, *whereabouts(state, range(len(state.ranks)))],
        fixes=["See where the peers are with `%dist_stacks`, and check the network between them."],
        confidence="unknown",
        stage=first.position,
    )
