"""Brings the live rules together into one verdict."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import msgspec

from nbdist.common.units import duration
from nbdist.common.wording import name_ranks, signal_name
from nbdist.diagnose.doctor import with_warnings
from nbdist.diagnose.live.aborts import abort_warnings, script_was_aborted
from nbdist.diagnose.live.attached import attached_verdict, with_callers
from nbdist.diagnose.live.failures import failure_verdict, refined, suspicions
from nbdist.diagnose.live.findings import finding
from nbdist.diagnose.live.guard import RuleErrors, attempt, collecting_errors
from nbdist.diagnose.live.hangs import (
    absence_verdict,
    deadlock_verdict,
    describe_wait,
    overdue_verdict,
)
from nbdist.diagnose.live.jobs import job_verdict
from nbdist.diagnose.live.mismatches import first_mismatch, mismatch_verdict
from nbdist.diagnose.live.nodes import difference_verdict, node_verdict, raised_by_itself
from nbdist.diagnose.live.pipelines import microbatch_verdict
from nbdist.diagnose.live.silent import SilentFaults, what_was_checked
from nbdist.diagnose.live.standstills import standstill_verdict
from nbdist.diagnose.live.waits import CERTAIN_AFTER, find_waits, left_unmatched
from nbdist.protocol.verdict import Outcome, Verdict
from nbdist.state import RunState, Wait

_REPORT_IT = "This is a bug in nbdist and not in your script; please report it."
_FREED = "An interrupt has since freed the ranks, so the script cannot be continued."


class Judge:
    """Reviews one run as it goes. All that it remembers is what it has found before."""

    def __init__(self, hang_timeout: float | None = None) -> None:
        self.errors: RuleErrors = {}  # of the last review
        self.remarks: list[Verdict] = []  # of the last review: findings whose outcome is `ok`
        self._hang_timeout = hang_timeout
        self._timed_out: Verdict | None = None
        self._silent = SilentFaults()
        self._silent_findings: list[Verdict] = []

    def review(self, state: RunState) -> tuple[list[Wait], Verdict | None]:
        with collecting_errors() as self.errors:
            waits = attempt(find_waits, state) or []
            state = replace(state, waits=waits)
            verdict = self._verdict(state)
        if self.errors:
            verdict = _despite_errors(state, verdict, self.errors)
        return waits, verdict

    def _verdict(self, state: RunState) -> Verdict | None:
        found: dict[str | None, Verdict] = {}
        self.remarks = []
        for verdict in filter(None, self._findings(state)):
            if verdict.cause in state.ignored and verdict.outcome in ("suspect", "ok"):
                continue
            if verdict.outcome == "ok":
                self.remarks.append(verdict)
                continue
            verdict = attempt(refined, state, verdict) or verdict
            found.setdefault(verdict.cause, verdict)
        if hang := _interrupted_hang(state):
            if not any(verdict.outcome in ("failed", "hung") for verdict in found.values()):
                found.pop(hang.cause, None)
                return msgspec.structs.replace(hang, also=list(found.values()))
            found.setdefault(hang.cause, hang)
        if not found:
            return None
        main, *also = found.values()
        main = attempt(with_callers, state, main) or main
        main = msgspec.structs.replace(main, also=[*main.also, *also])
        return attempt(with_warnings, main, state) or main

    def _findings(self, state: RunState) -> Iterator[Verdict | None]:
        """The gravest first."""
        limit = self._hang_timeout
        yield from attempt(_launch_failures, state) or ()
        if state.job is not None and not state.ranks:
            yield attempt(job_verdict, state)
            return
        yield attempt(microbatch_verdict, state)
        machines = attempt(node_verdict, state) or attempt(attached_verdict, state, limit)
        if machines and (
            machines.cause == "collective-timeout" or not attempt(raised_by_itself, state)
        ):
            yield machines
        elif failure := attempt(failure_verdict, state):
            yield from (failure, machines)
        elif deadlock := attempt(deadlock_verdict, state):
            yield deadlock
        elif overdue := self._overdue(state):
            self._timed_out = overdue
            yield overdue
        yield attempt(job_verdict, state)
        if self._timed_out is not None:  # the slow rank came after all
            yield msgspec.structs.replace(self._timed_out, outcome="suspect")
        yield attempt(_silent_mismatch, state)
        if not script_was_aborted(state):  # or the abort's damage would be blamed on the script
            self._silent_findings = attempt(self._silent.review, state) or []
        yield from self._silent_findings
        yield from attempt(suspicions, state) or ()
        yield attempt(difference_verdict, state)

    def _overdue(self, state: RunState) -> Verdict | None:
        """A rank whose own GPU is stuck is not to blame for keeping others waiting."""
        limit = self._hang_timeout
        return attempt(standstill_verdict, state, limit) or attempt(overdue_verdict, state, limit)


def _interrupted_hang(state: RunState) -> Verdict | None:
    """Freeing the ranks does not make the run a healthy one."""
    if state.interrupted_hang is None:
        return None
    hang = msgspec.structs.replace(state.interrupted_hang, also=[])
    if any(rank.phase == "running" for rank in state.ranks):
        return hang
    return msgspec.structs.replace(hang, freed=True, evidence=[*hang.evidence, _FREED])


def _despite_errors(state: RunState, verdict: Verdict | None, errors: RuleErrors) -> Verdict:
    """A run that could not be checked is never `ok`, and a broken one is never only `suspect`."""
    evidence = [f"nbdist's rule {name} raised {error!r}" for name, error in errors.items()]
    outcome = _plain_outcome(state)
    if verdict is not None and (verdict.outcome != "suspect" or outcome == "suspect"):
        return msgspec.structs.replace(verdict, evidence=[*verdict.evidence, *evidence])
    summaries = {
        "failed": f"The run failed on {name_ranks(state.failed_ranks)}; nbdist could not tell why.",
        "hung": "The ranks make no progress; nbdist could not tell why.",
        "suspect": "nbdist could not check this run.",
    }
    return Verdict(
        outcome=outcome,
        cause="insufficient-evidence",
        confidence="unknown",
        summary=summaries[outcome],
        evidence=evidence,
        fixes=[_REPORT_IT],
        stages=state.common_stages,
        also=[verdict] if verdict else [],
    )


def _plain_outcome(state: RunState) -> Outcome:
    if state.failed_ranks:
        return "failed"
    since = [rank.blocked_since for rank in state.ranks if rank.busy]
    all_blocked = all(time is not None and state.now - time >= CERTAIN_AFTER for time in since)
    paused = any(rank.phase == "paused" for rank in state.ranks)
    if state.stuck or (since and all_blocked and not paused):
        return "hung"
    return "suspect"


def _launch_failures(state: RunState) -> list[Verdict]:
    verdicts = []
    for node in state.nodes.values():
        if node.failure is not None:
            cause, message = node.failure.cause, node.failure.message
            if cause == "port-in-use":
                stage = "init_process_group"
            else:
                stage = "startup"
            verdicts.append(finding(state, "failed", cause, [], message, stage=stage))
    for index, ending in state.lost_nodes.items():
        if ending.kind == "signal":
            ranks = [rank.rank for rank in state.ranks if rank.node == index]
            verdicts.append(finding(state, "failed", "external-signal", ranks, ending.detail))
        elif ending.kind == "exited":
            verdicts.append(
                finding(
                    state,
                    "failed",
                    "insufficient-evidence",
                    [],
                    ending.detail,
                    fixes=[_REPORT_IT],
                    confidence="unknown",
                )
            )
    return verdicts


def _silent_mismatch(state: RunState) -> Verdict | None:
    pairing = first_mismatch(state)
    if pairing is not None:
        ranks = [state.ranks[rank] for rank in pairing]
        if all(not r.busy or r.collectives[-1] is not pairing[r.rank] for r in ranks):
            return mismatch_verdict(state, pairing, "suspect")
    elif all(rank.phase == "finished" for rank in state.ranks):
        for wait in left_unmatched(state):
            if wait.call.gives_up_after is None:
                return absence_verdict(state, wait, list(wait.missing), "suspect")
    return None


def verdict_so_far(state: RunState) -> Verdict:
    """The state's verdict, or `ok` with where the run stands."""
    verdict = state.verdict or _nothing_wrong(state)
    return msgspec.structs.replace(
        verdict,
        evidence=[*verdict.evidence, *abort_warnings(state)],
        also=[*verdict.also, *state.remarks],
        checked=what_was_checked(state),
    )


def interrupted(so_far: Verdict, signal_number: int, waits: Sequence[str] = ()) -> Verdict:
    """The verdict on a run that nbdist was told to end, as by a scheduler at its time limit.

    That may have ended the ranks first, so `waits` says how they stood before.
    """
    also = so_far.also
    if so_far.cause not in (None, "external-signal"):
        also = [so_far]
    return Verdict(
        outcome="failed",
        cause="external-signal",
        summary="The run was interrupted before it ended.",
        evidence=[f"nbdist got {signal_name(signal_number)}", *waits],
        stages=so_far.stages,
        also=also,
        checked=so_far.checked,
    )


def describe_waits(state: RunState) -> list[str]:
    return [f"{describe_wait(state, w)}, for {duration(w.seconds)} now" for w in state.waits]


def _nothing_wrong(state: RunState) -> Verdict:
    if state.status == "finished":
        summary = "Every rank finished, and nothing looked wrong."
    else:
        summary = f"Nothing has gone wrong so far; the run is {state.status}."
    evidence = describe_waits(state)
    return Verdict(outcome="ok", summary=summary, evidence=evidence, stages=state.common_stages)
