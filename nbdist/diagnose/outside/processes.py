"""The verdict on readings of a job's processes."""

import re
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from nbdist.common.grouping import group_by_value
from nbdist.common.wording import at, name_ranks, ranks_that, sentence
from nbdist.diagnose.live.decisions import TRAINING, route_of
from nbdist.diagnose.live.findings import finding, location_of, quoted
from nbdist.diagnose.live.hangs import NEW_GROUP_EVERYWHERE, ORDER_MESSAGES
from nbdist.diagnose.live.mismatches import sequence_fixes
from nbdist.diagnose.live.parting_advice import activity, in_users_terms, parting_culprits
from nbdist.diagnose.live.partings import Calls, find_parting, purpose
from nbdist.diagnose.outside.activity import Kind, activity_of
from nbdist.diagnose.outside.readings import JobReading, RankReading
from nbdist.diagnose.outside.variables import ahead, differences
from nbdist.diagnose.shared.minority import minority
from nbdist.protocol.records import MEETINGS, Collective, Frame
from nbdist.protocol.verdict import Confidence, Outcome, Verdict
from nbdist.state import RankState, RunState

DESTROY = "destroy_process_group"
MESSAGES = ("send", "recv", "isend", "irecv", "batch_isend_irecv")

_ONE_RANK = re.compile(
    r"""(?:rank|RANK|process_index)\W* [=!]= ["']?(\d+)|is_\w*(?:main|master|zero)"""
)
_SAME_SIZES = "Check that the ranks pass the same group, and tensors of the same size."
_WATCH_LONGER = "If it may only be slow, watch it for longer, with `--seconds 60`."
_RUN_WATCHED = (
    "Next: `%dist_launch`, followed by your command, records every collective with its shapes, "
    "and proves where the ranks part."
)


def judge_processes(job: JobReading) -> Verdict:
    return _Judge(job).verdict()


class _Judge:
    def __init__(self, job: JobReading) -> None:
        self._job = job
        self._ranks = {rank.rank: rank for rank in job.ranks}
        self._doing = {rank.rank: activity_of(rank, job) for rank in job.ranks}
        self._calls = {
            rank: call
            for rank in self._those("waits")
            if (call := self._ranks[rank].call or self._ranks[rank].queued)
        }
        self._watched = f"{job.seconds:.0f} s"
        states = [RankState(rank) for rank in range(job.world_size)]
        for rank in job.ranks:
            states[rank.rank].where = rank.where
        self._state = RunState("", "", "cpu", states, routes=job.routes)

    def verdict(self) -> Verdict:
        verdict = self._by_activity()
        joining = any(call.op == "init_process_group" for call in self._calls.values())
        notes = self._limits()
        if verdict.outcome == "ok":
            watched = f"The stacks, CPU time and I/O of {name_ranks(self._ranks)}"
            checked = [f"{watched}, for {self._watched}", *notes]
            return replace(verdict, checked=checked)
        nccl = [f"NCCL RAS: {problem}" for problem in self._job.ras.problems[:6]]
        return replace(
            verdict,
            stage="init_process_group" if joining else None,
            evidence=[*verdict.evidence, *differences(self._job.ranks), *nccl, *notes],
        )

    def _by_activity(self) -> Verdict:
        if suspended := self._those("suspended"):
            return self._suspended(suspended)
        if self._those("works") or self._job.ras.counts_moved:
            return self._working()
        if unclear := self._those("unclear"):
            words = self._doing[unclear[0]].words
            return self._unknown(f"{ranks_that(unclear, 'is', 'are')} {words}")
        if not self._calls:
            return self._unknown(f"No rank has moved in {self._watched}, and none waits for a peer")
        if idle := self._those("idle"):
            return self._kept_waiting(idle)
        leaving = [rank for rank, call in self._calls.items() if call.op == DESTROY]
        gone = sorted([*self._job.ended, *self._those("exits"), *leaving])
        if gone and len(leaving) < len(self._calls):
            return self._left(gone)
        if len({purpose(call) for call in self._calls.values()}) > 1:
            return self._different_calls()
        return self._same_call()

    def _those(self, kind: Kind) -> list[int]:
        return [rank for rank, doing in self._doing.items() if doing.kind == kind]

    # The verdicts

    def _suspended(self, ranks: list[int]) -> Verdict:
        pids = " ".join(str(self._ranks[rank].pid) for rank in ranks)
        summary = f"{ranks_that(ranks, 'is', 'are')} suspended by a signal or a debugger."
        fixes = [f"Detach the debugger, or run `kill -CONT {pids}`."]
        return self._finding("collective-timeout", ranks, summary, fixes, confidence="proven")

    def _working(self) -> Verdict:
        working = self._those("works")
        if not self._calls or not working:
            return Verdict(outcome="ok", summary="The job is working.", evidence=self._positions())
        where = self._ranks[working[0]].where
        straggler = finding(
            self._state,
            "ok",
            "straggler",
            working,
            f"{ranks_that(self._calls, 'has', 'have')} waited all of {self._watched}, while "
            f"{ranks_that(working, 'works', 'work')}{at(where)}.",
            fixes=["If that should have ended by now, look there. " + _WATCH_LONGER],
            confidence="likely",
        )
        return Verdict(
            outcome="ok",
            summary=f"The job is not hung: {ranks_that(working, 'is', 'are')} still working.",
            evidence=self._positions(),
            also=[replace(straggler, stage=None)],
        )

    def _kept_waiting(self, idle: list[int]) -> Verdict:
        first = self._ranks[idle[0]]
        where = first.worker or first.where
        summary = (
            f"{ranks_that(idle, 'is', 'are')} {self._doing[idle[0]].words}{at(where)}, while "
            f"{self._waiting(self._calls)}."
        )
        joining = all(call.op == "init_process_group" for call in self._calls.values())
        cause = "rendezvous-failed" if joining else "collective-timeout"
        fix = (
            f"Find what the line{at(where)} waits for: it has used no CPU and done no I/O in "
            f"{self._watched}."
        )
        return self._finding(cause, idle, summary, [fix, _WATCH_LONGER], where=where)

    def _left(self, gone: list[int]) -> Verdict:
        calls = {rank: call for rank, call in self._calls.items() if rank not in gone}
        call = next(iter(calls.values()))
        if set(gone) <= set(self._calls):
            left = ranks_that(gone, f"has called {DESTROY}", f"have called {DESTROY}")
        else:
            left = ranks_that(gone, "has ended", "have ended")
        summary = f"{left}, while {self._waiting(calls)}."
        if call.op == "init_process_group":
            fixes = ["Call init_process_group on every rank, before any branch on the rank."]
            return self._finding("rendezvous-failed", gone, summary, fixes)
        culprits = list(calls) if len(calls) < len(gone) else gone
        verdict = self._finding(
            "collective-mismatch",
            culprits,
            summary,
            sequence_fixes(self._state, call),
            where=call.where,
        )
        return self._with_parting(verdict, dict.fromkeys(gone) | calls)

    def _different_calls(self) -> Verdict:
        calls = self._calls
        ops = {call.op for call in calls.values()}
        purposes = {rank: purpose(call) for rank, call in calls.items()}
        culprits = minority(purposes, lambda rank: _normality(calls[rank])) or self._further_on()
        fixes = sequence_fixes(self._state, *calls.values())
        if ops <= {*MESSAGES}:  # they are branched on the rank by right
            culprits, fixes = list(calls), [ORDER_MESSAGES]
        elif "new_group" in ops:
            fixes = [NEW_GROUP_EVERYWHERE]
        sides = list(group_by_value(purposes).values())
        sides.sort(key=lambda side: side[0] not in culprits)
        summary = f"{self._waiting(sides[0])}, while {self._waiting(sides[1])}."
        cause = "rendezvous-failed" if "init_process_group" in ops else "collective-mismatch"
        verdict = self._finding(cause, culprits, summary, fixes, where=calls[culprits[0]].where)
        return self._with_parting(verdict, calls)

    def _further_on(self) -> list[int]:
        """Those that went past the others' call. In a loop, nobody can tell who did."""
        routes = {rank: route_of(self._state, call) for rank, call in self._calls.items()}
        lines = {rank: [place.where.line for place in route] for rank, route in routes.items()}
        further = [rank for rank in lines if lines[rank] > min(lines.values())]
        guards = (guard for rank in further for place in routes[rank] for guard in place.guards)
        if not further or any(guard.kind == "loop" for guard in guards):
            return list(self._calls)
        return further

    def _same_call(self) -> Verdict:
        call = next(iter(self._calls.values()))
        waiting = self._waiting(self._calls)
        named = [rank.rank for rank in self._job.ranks if rank.pid in self._job.ras.pids]
        if 2 * len(named) >= self._job.world_size:  # on a tie, RAS names both sides
            named = []
        # On NCCL, a rank that never reads its GPU runs a few steps ahead in a healthy job too.
        lines = {rank.where for rank in self._job.ranks}
        if odd := (ahead(self._job.ranks) if len(lines) == 1 else []) or named:
            summary = f"{waiting}, but {ranks_that(odd, 'is', 'are')} out of step."
            fixes = sequence_fixes(self._state, call)
            return self._finding("collective-mismatch", odd, summary, fixes, where=call.where)
        if self._job.remote:
            return self._unknown(f"{waiting}, perhaps for a rank on another machine", call.where)
        if call.op == "init_process_group":
            return self._never_met(waiting, call)
        unread = any(rank.on_nccl and rank.gpu == "unknown" for rank in self._job.ranks)
        if unread and not self._job.ras.problems:
            return self._unknown(
                f"{waiting}, and NVML does not say if the GPUs compute", call.where
            )
        summary = f"{waiting}, and none of them moves."
        if call.op in MESSAGES:
            fixes = [ORDER_MESSAGES]
        else:
            fixes = [*sequence_fixes(self._state, call), _SAME_SIZES, _RUN_WATCHED]
        verdict = self._finding("collective-mismatch", [], summary, fixes, where=call.where)
        return self._with_one_sided(verdict)

    def _never_met(self, waiting: str, call: Collective) -> Verdict:
        size = self._job.world_size
        odd = [rank for rank in self._job.ranks if rank.joins_as not in (None, (rank.rank, size))]
        if not odd or odd[0].joins_as is None:
            return self._finding("rendezvous-failed", [], f"{waiting}.", [], where=call.where)
        summary = (
            f"{waiting}, and rank {odd[0].rank} of {size} joins as rank {odd[0].joins_as[0]} of "
            f"{odd[0].joins_as[1]}."
        )
        fixes = ["Pass the launcher's rank and world size, or leave both arguments out."]
        return self._finding("rendezvous-failed", [rank.rank for rank in odd], summary, fixes)

    def _unknown(self, seen: str, where: Frame | None = None) -> Verdict:
        fixes = [_WATCH_LONGER, _RUN_WATCHED]
        if self._job.remote:
            fixes.insert(0, "Run `nbdist inspect` on the job's other machines.")
        summary = f"{seen}. That does not show whether the job hangs."
        return self._finding(
            "insufficient-evidence", [], summary, fixes, "suspect", "unknown", where
        )

    def _finding(
        self,
        cause: str,
        ranks: Sequence[int],
        summary: str,
        fixes: Sequence[str],
        outcome: Outcome = "hung",
        confidence: Confidence = "likely",
        where: Frame | None = None,
    ) -> Verdict:
        return finding(
            self._state,
            outcome,
            cause,
            ranks,
            summary,
            evidence=self._positions(),
            fixes=fixes,
            confidence=confidence,
            where=where,
        )

    def _with_parting(self, verdict: Verdict, calls: Calls) -> Verdict:
        """The source says which statement leads to the call of only one side."""
        parting = find_parting(self._state, calls)
        if parting is None or not parting.decisions:
            return self._with_one_sided(verdict)
        decision = parting.decisions[0]
        culprits = parting_culprits(self._state, parting, decision)
        if len(parting.inside) == len(parting.outside) and decision.guard.basis == "rank":
            culprits = self._singled_out(decision.guard.where) or culprits
        if culprits != verdict.ranks:
            first = calls.get(culprits[0])
            where = first.where if first else decision.guard.where
            verdict = self._finding(
                "collective-mismatch", culprits, verdict.summary, verdict.fixes, where=where
            )
        verdict = replace(in_users_terms(self._state, verdict, calls), ranks=culprits)
        return verdict if decision.is_certain else self._with_one_sided(verdict)

    def _with_one_sided(self, verdict: Verdict) -> Verdict:
        branch = next((rank.one_sided for rank in self._job.ranks if rank.one_sided), None)
        if branch is None or verdict.cause != "collective-mismatch":
            return verdict
        seen = f"Earlier, only some ranks communicate under the `if`{_quoted(branch)}"
        fix = f"Have every rank make the calls under the `if` at {branch}, or none."
        return replace(
            verdict,
            ranks=self._singled_out(branch) or verdict.ranks,
            location=location_of(branch),
            evidence=[*verdict.evidence, seen],
            fixes=[fix, _RUN_WATCHED],
        )

    def _singled_out(self, branch: Frame) -> list[int]:
        """The one rank that a test such as `rank != 1` treats differently."""
        found = _ONE_RANK.search(branch.code)
        if found is None or int(found[1] or 0) >= self._job.world_size:
            return []
        return [int(found[1] or 0)]

    # Words

    def _waiting(self, ranks: Iterable[int]) -> str:
        first = min(ranks)
        alike = [r for r in ranks if purpose(self._calls[r]) == purpose(self._calls[first])]
        return f"{ranks_that(alike, 'waits', 'wait')} {self._wait(self._ranks[first])}"

    def _wait(self, rank: RankReading) -> str:
        if rank.call is not None:
            return f"in {self._call(rank.call)}"
        if rank.queued is None or rank.queued.where == rank.where:
            return f"for the GPU{at(rank.where)}"
        return f"for the GPU{at(rank.where)}, after {self._call(rank.queued)}"

    def _call(self, call: Collective) -> str:
        if call.origin and call.op not in ("collective", *MEETINGS) and call.route:
            return f"{call.origin}'s {call.op}, from {activity(self._state, call)}"
        return activity(self._state, call)

    def _positions(self) -> list[str]:
        texts = {rank.rank: self._position(rank) for rank in self._job.ranks}
        texts |= dict.fromkeys(self._job.ended, "ended; its process is gone")
        sides = group_by_value(texts).items()
        return [sentence(f"{name_ranks(ranks)}: {text}") for text, ranks in sides]

    def _position(self, rank: RankReading) -> str:
        doing = self._doing[rank.rank]
        if doing.kind == "waits":
            text = f"waiting {self._wait(rank)}"
        else:
            text = doing.words + _quoted(rank.where)
        if rank.worker:
            text += f", and a worker is{_quoted(rank.worker)}"
        return text

    def _limits(self) -> list[str]:
        job, notes = self._job, []
        if job.remote:
            remote = ranks_that(job.remote, "is", "are")
            notes.append(sentence(f"{remote} on another machine, or under another launcher"))
        if any(rank.edited for rank in job.ranks):
            notes.append("The source has changed since the job started, so its lines are not shown")
        if job.ras.unavailable:
            notes.append(f"NCCL's RAS report was not read: {job.ras.unavailable}")
        return notes


def _normality(call: Collective) -> tuple[bool, bool]:
    """The signs that a call is the one that was due."""
    return not call.guarded, call.origin in TRAINING


def _quoted(where: Frame | None) -> str:
    if where is None or not where.code:
        return at(where)
    return at(quoted(where))
