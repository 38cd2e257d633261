"""Trials of a cell, on ranks that stay alive and keep their model."""

import threading
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

import msgspec

from nbdist.bisection.findings import SearchTarget
from nbdist.bisection.parameter import Range
from nbdist.bisection.safety import EQUAL_SHARES, equal_shares, neighbours, unlimited_ranks
from nbdist.bisection.trial import Trial
from nbdist.cluster import ClusterCore, planning
from nbdist.common.wording import name_ranks, sentence
from nbdist.diagnose.causes import CAUSES, recognise
from nbdist.diagnose.live.failures.case import Case
from nbdist.diagnose.live.failures.oom import facts_on
from nbdist.diagnose.live.failures.oom.advice import advise
from nbdist.diagnose.live.findings import location_of
from nbdist.errors import NbdistError, RankError
from nbdist.protocol.records import innermost_user_frame
from nbdist.protocol.trials import CellTrial
from nbdist.protocol.verdict import Verdict


class Reruns:
    def __init__(self, cluster: ClusterCore, cell: str, span: Range, steps: int) -> None:
        if not all(part.isidentifier() for part in span.name.split(".")):
            raise NbdistError(f"{span.name} is not a variable; name one that the cell reads.")
        try:
            compile(cell, "<cell>", "exec")
        except SyntaxError as error:
            raise NbdistError(f"The cell is not Python: {error}.") from None
        spec = cluster.spec
        if spec.device == "cpu" and len(unlimited_ranks(spec)) == spec.nproc:
            raise NbdistError(
                "CPU ranks would exhaust this machine's RAM before they ran out, so launch them "
                "with a limit, as in %dist_launch --memory-limit 2GiB."
            )
        self._cluster, self._cell = cluster, cell
        cluster.wait_for(lambda state: all(r.phase != "starting" for r in state.ranks))
        if spec.program.kind == "idle":
            cluster.wait()
        self._check_ranks()
        with cluster.lock:
            ours = {rank.pid for rank in cluster.state.ranks if rank.pid} | cluster.state.host_pids
            held = {rank.rank: rank.memory for rank in cluster.state.ranks}
        self._neighbours = notes = neighbours(spec, ours=ours)
        self._shares = equal_shares(spec, held)
        if self._shares:
            notes = (*notes, EQUAL_SHARES)
        self._warmed_up = False
        self.subject = SearchTarget(span, "cell", steps, notes=notes, opens=False)
        self.tell: Callable[[Sequence[str]], None] = lambda notices: None

    def make_room(self) -> None:
        """The trials run on the ranks that hold the memory."""

    def run(self, value: int, cancelled: threading.Event) -> Trial | None:
        if not self._warmed_up:  # libraries allocate on first use, which no later trial would
            first = self._run(value, cancelled)
            if first is None or first.outcome == "failed":
                return first
            self._warmed_up = True
        return self._run(value, cancelled)

    def reconsider(self, trials: Sequence[Trial], cancelled: threading.Event) -> bool:
        return False  # a variable can be set in only one way

    def _run(self, value: int, cancelled: threading.Event) -> Trial | None:
        def interrupt_if_cancelled(_: object) -> None:
            if cancelled.is_set():
                raise KeyboardInterrupt

        self._check_ranks()
        cluster, subject, began = self._cluster, self.subject, time.monotonic()
        arguments = {
            "code": self._cell,
            "name": subject.range.name,
            "value": value,
            "repeats": subject.steps,
            "key": uuid.uuid4().hex,
            "leave_room": bool(self._neighbours),
            "shares": [self._shares.get(rank) for rank in range(cluster.spec.nproc)],
        }
        try:
            request = cluster.request("try_cell", arguments, None, interrupt_if_cancelled)
        except KeyboardInterrupt:
            return None
        if request.pending:  # in a send or a recv, for which the ranks take no vote
            cluster.interrupt()
        replies = request.replies.values()
        results = [msgspec.convert(reply.value, CellTrial | None) for reply in replies]
        answered = [result for result in results if result is not None]
        if len(answered) < len(results):
            raise RankError(cluster.problem_with(request) or "The ranks were stopped.")
        trial = _judge(value, answered, time.monotonic() - began, subject.steps)
        self.tell([notice for result in answered for notice in result.not_restored])
        if trial.outcome == "oom":
            return self._with_advice(trial, answered[trial.ranks[0]])
        return trial

    def _with_advice(self, trial: Trial, result: CellTrial) -> Trial:
        stage = "first_forward" if result.stage else "startup"  # whether the model was at work
        with self._cluster.lock:
            state = self._cluster.state
            case = Case(state, state.ranks[trial.ranks[0]], result.error, stage)
            facts = facts_on(case, result.usage.limit, result.held)
        if facts is None or trial.verdict is None:
            return trial
        verdict = msgspec.structs.replace(trial.verdict, fixes=advise(facts))
        return replace(trial, oom=facts, verdict=verdict)

    def close(self) -> None:
        """The ranks are the user's."""

    def open(self, trial: Trial, wait: bool) -> ClusterCore:
        raise NbdistError(
            f"A cell has no stages to step through; run it with %%dist and "
            f"{self.subject.range.name} = {trial.value} to look at the failure."
        )

    def _check_ranks(self) -> None:
        with self._cluster.lock:
            state = self._cluster.state
            planning.check_no_cell(state, range(len(state.ranks)))
            at_rest = state.status in ("paused", "finished") and not state.waiting
            mid_step = any(rank.completed[-1:] == ["first_forward"] for rank in state.ranks)
        if not at_rest:
            raise NbdistError(
                "%%dist_bisect needs all ranks paused between steps, but the run is "
                f"{state.status}. Run `%dist_restart distribute` first, or use %dist_bisect "
                "(with one %) to relaunch the script for each trial."
            )
        if mid_step and state.status == "paused":
            raise NbdistError(
                "The ranks are between a forward and its backward, and a trial would corrupt "
                "that step. Run `%dist_step optimizer_step` first."
            )


def _judge(value: int, results: list[CellTrial], seconds: float, steps: int) -> Trial:
    usage = [result.usage for result in results]
    broken = [rank for rank, result in enumerate(results) if result.error]
    if not broken:
        return Trial(value, "ok", usage, seconds=seconds, steps=steps)
    otherwise = [rank for rank in broken if not results[rank].out_of_memory]
    ranks = otherwise or broken
    first = results[ranks[0]]
    verdict = _verdict(first, ranks)
    outcome: Literal["failed", "oom"] = "failed" if otherwise else "oom"
    return Trial(value, outcome, usage, first.stage, ranks, seconds, verdict=verdict)


def _verdict(result: CellTrial, ranks: list[int]) -> Verdict:
    assert result.error is not None
    text = f"{result.error.type}: {result.error.message}"
    known = recognise(text)
    if result.out_of_memory:
        cause = "device-oom"
    elif known:
        cause = known.cause
    else:
        cause = "user-error"
    where = innermost_user_frame(result.error.frames)
    return Verdict(
        outcome="failed",
        cause=cause,
        ranks=ranks,
        stage=result.stage,
        location=location_of(where),
        summary=sentence(f"{name_ranks(ranks)} raised {text.splitlines()[0]}"),
        evidence=[f"{where}: {where.code}"] if where else [],
        fixes=list(CAUSES[cause].fixes),
    )
