"""Brings the live rules together into one verdict."""

from collections.abc import Iterator
from dataclasses import replace

import msgspec

from nbdist.diagnose.live.aborts import abort_warnings, script_was_aborted
from nbdist.diagnose.live.attached import attached_verdict, with_callers
from nbdist.diagnose.live.failures import failure_verdict, refined, suspicions
from nbdist.diagnose.live.findings import finding
from nbdist.diagnose.live.hangs import (
    absence_verdict,
    deadlock_verdict,
    describe_wait,
    overdue_verdict,
)
from nbdist.diagnose.live.mismatches import first_mismatch, mismatch_verdict
from nbdist.diagnose.live.nodes import difference_verdict, node_verdict, raised_by_itself
from nbdist.diagnose.live.silent import SilentFaults
from nbdist.diagnose.live.standstills import standstill_verdict
from nbdist.diagnose.live.waits import find_waits, left_unmatched
from nbdist.protocol.verdict import Verdict
from nbdist.protocol.wording import duration
from nbdist.state import RunState, Wait


class Judge:
    """Reviews one run as it goes. All that it remembers is how long things have lasted."""

    def __init__(self, hang_timeout: float | None = None) -> None:
        self._hang_timeout = hang_timeout
        self._reviewed_at = 0.0
        self._waited: dict[object, float] = {}
        self._timed_out: Verdict | None = None
        self._silent = SilentFaults()
        self._silent_findings: list[Verdict] = []

    def review(self, state: RunState) -> tuple[list[Wait], Verdict | None]:
        waits = self._timed(state, find_waits(state))
        state = replace(state, waits=waits)
        found: dict[str | None, Verdict] = {}
        for verdict in self._findings(state):
            if verdict is not None:
                verdict = refined(state, verdict)
                found.setdefault(verdict.cause, verdict)
        if not found:
            return waits, None
        main, *also = found.values()
        main = main if state.muster is None else with_callers(state, main)
        return waits, msgspec.structs.replace(main, also=[*main.also, *also])

    def _findings(self, state: RunState) -> Iterator[Verdict | None]:
        """The gravest first."""
        yield from _launch_failures(state)
        machines = node_verdict(state) or attached_verdict(state, self._hang_timeout)
        if machines and (machines.cause == "collective-timeout" or not raised_by_itself(state)):
            yield machines
        elif failure := failure_verdict(state):
            yield from (failure, machines)
        elif deadlock := deadlock_verdict(state):
            yield deadlock
        elif overdue := self._overdue(state):
            self._timed_out = overdue
            yield overdue
        if self._timed_out is not None:  # the slow rank came after all
            yield msgspec.structs.replace(self._timed_out, outcome="suspect")
        yield _silent_mismatch(state)
        if not script_was_aborted(state):  # or the abort's damage would be blamed on the script
            self._silent_findings = self._silent.review(state)
        yield from self._silent_findings
        yield from suspicions(state)
        yield difference_verdict(state)

    def _overdue(self, state: RunState) -> Verdict | None:
        """A rank whose own GPU is stuck is not to blame for keeping others waiting."""
        limit = self._hang_timeout
        return standstill_verdict(state, limit) or overdue_verdict(state, limit)

    def _timed(self, state: RunState, waits: list[Wait]) -> list[Wait]:
        """The clock of a wait stands still while any rank is paused that it may depend on."""
        elapsed, self._reviewed_at = state.now - self._reviewed_at, state.now
        paused = {rank.rank for rank in state.ranks if not rank.busy}
        waiting = {rank for wait in waits for rank in wait.ranks}
        clocks: dict[object, float] = {}
        for wait in waits:
            key = (wait.call.group, wait.call.seq, wait.call.op, wait.call.peer)
            held = paused.intersection(wait.missing) or (
                paused and waiting.issuperset(wait.missing)
            )
            clocks[key] = self._waited[key] + (0 if held else elapsed) if key in self._waited else 0
        self._waited = clocks
        return [
            replace(w, seconds=clocks[w.call.group, w.call.seq, w.call.op, w.call.peer])
            for w in waits
        ]


def _launch_failures(state: RunState) -> Iterator[Verdict]:
    for node in state.nodes.values():
        if node.failure is not None:
            cause, message = node.failure.cause, node.failure.message
            stage = "init_process_group" if cause == "port-in-use" else "startup"
            yield finding(state, "failed", cause, [], message, stage=stage)
    for index, reason in state.lost_nodes.items() if state.muster is None else ():
        ranks = [rank.rank for rank in state.ranks if rank.node == index]
        if "signal" in reason.partition(":")[0]:
            yield finding(state, "failed", "external-signal", ranks, reason)
        else:
            fixes = ["This is a bug in nbdist and not in your script; please report it."]
            cause = "insufficient-evidence"
            yield finding(state, "failed", cause, [], reason, fixes=fixes, confidence="unknown")


def _silent_mismatch(state: RunState) -> Verdict | None:
    pairing = first_mismatch(state)
    if pairing is not None:
        ranks = [state.ranks[rank] for rank in pairing]
        if all(not r.busy or r.collectives[-1] is not pairing[r.rank] for r in ranks):
            return mismatch_verdict(state, pairing, "suspect")
    elif all(rank.phase == "finished" for rank in state.ranks):
        for wait in left_unmatched(state):
            return absence_verdict(state, wait, list(wait.missing), "suspect")
    return None


def verdict_so_far(state: RunState) -> Verdict:
    """The state's verdict, or `ok` with where the run stands."""
    verdict = state.verdict or _nothing_wrong(state)
    return msgspec.structs.replace(verdict, evidence=[*verdict.evidence, *abort_warnings(state)])


def _nothing_wrong(state: RunState) -> Verdict:
    if state.status == "finished":
        summary = "Every rank finished, and nothing looked wrong."
    else:
        summary = f"Nothing has gone wrong so far; the run is {state.status}."
    evidence = [f"{describe_wait(state, w)}, for {duration(w.seconds)} now" for w in state.waits]
    return Verdict(outcome="ok", summary=summary, evidence=evidence, stages=state.common_stages)
