"""Verdicts on ranks that wait: for good, or for too long."""

from collections.abc import Iterable

from nbdist.common.grouping import group_by_value
from nbdist.common.units import duration
from nbdist.common.wording import at, counted, name_ranks, ranks_that
from nbdist.diagnose.live.findings import describe_call, finding
from nbdist.diagnose.live.mismatches import (
    cannot_complete,
    first_mismatch,
    mismatch_verdict,
    odd_ones,
    sequence_fixes,
)
from nbdist.diagnose.live.parting_advice import SHARDING, in_users_terms
from nbdist.diagnose.live.skips import skipped_call
from nbdist.diagnose.live.waits import will_give_up
from nbdist.protocol.records import MEETINGS
from nbdist.protocol.verdict import Outcome, Verdict
from nbdist.state import RankState, RunState, Wait

ORDER_MESSAGES = (
    "Order the calls so that each send meets its recv: let even ranks send first and odd ranks "
    "receive first, or use `batch_isend_irecv`."
)
NEW_GROUP_EVERYWHERE = "Call `new_group` on every rank, members or not, in the same order."


def describe_wait(state: RunState, wait: Wait) -> str:
    call = describe_call(state, wait.call)
    return f"{ranks_that(wait.ranks, 'waits', 'wait')} in {call} for {name_ranks(wait.missing)}"


def whereabouts(state: RunState, ranks: Iterable[int]) -> list[str]:
    doing = group_by_value({rank: _doing(state.ranks[rank]) for rank in ranks})
    return [f"{name_ranks(members)}: {text}" for text, members in doing.items()]


def _doing(rank: RankState) -> str:
    place = at(rank.where)
    code = ""
    if rank.where and rank.where.code:
        code = f" (`{rank.where.code}`)"
    steps = ""
    if rank.step:
        steps = f", after {counted(rank.step, 'optimizer step')}"
    if rank.phase == "finished":
        return f"finished the script{place}{steps}"
    if rank.suspended:
        return f"suspended by a signal or a debugger{place}{code}{steps}"
    if rank.cell is not None:
        return f"running{place}{code}{steps}"
    return f"{rank.phase}{place}{code}{steps}"


def deadlock_verdict(state: RunState) -> Verdict | None:
    waits = [wait for wait in state.waits if wait.deadlocked]
    if not waits:
        return None
    pairing = first_mismatch(state)
    if pairing is not None and cannot_complete(state, pairing):
        return mismatch_verdict(state, pairing, "hung")
    for wait in waits:
        if absent := [rank for rank in wait.missing if _has_left(state.ranks[rank], wait)]:
            return absence_verdict(state, wait, absent, "hung")
    return _cycle_verdict(state, waits)


def _has_left(rank: RankState, wait: Wait) -> bool:
    return not rank.busy or wait.call.group in rank.destroyed


def _never_joined(state: RunState, waiter: int, absent: list[int]) -> bool:
    """On NCCL, init_process_group may return at once, and the first collective waits instead."""
    joined = "init_process_group" in state.ranks[waiter].completed
    return joined and not any(state.ranks[r].issued for r in absent)


def absence_verdict(state: RunState, wait: Wait, absent: list[int], outcome: Outcome) -> Verdict:
    """Some ranks went their way without a call that the others made."""
    call, waiting = wait.call, list(wait.ranks)
    in_cell = state.ranks[waiting[0]].cell is not None
    evidence = [describe_wait(state, wait), *whereabouts(state, absent)]
    if call.op == "init_process_group" or _never_joined(state, waiting[0], absent):
        summary = f"{name_ranks(absent)} ended without calling init_process_group."
        fixes = ["Call init_process_group on every rank, before any branch on the rank."]
        return finding(
            state, outcome, "rendezvous-failed", absent, summary, evidence=evidence, fixes=fixes
        )
    if steps := {state.ranks[rank].step for rank in waiting} - {0}:
        evidence.append(f"{name_ranks(waiting)}: at optimizer step {max(steps) + 1}")
    left, where = "finished", None
    if in_cell:
        left = "left the cell"
    elif call.group in (destroyed := state.ranks[absent[0]].destroyed):
        left, where = "called destroy_process_group", destroyed[call.group]
    summary = (
        f"{name_ranks(absent)} {left} without joining {describe_call(state, call)}, "
        f"which {ranks_that(waiting, 'calls', 'call')}."
    )
    culprits = absent
    if len(waiting) < len(absent):
        culprits = waiting
        where = call.where
    verdict = finding(
        state,
        outcome,
        "collective-mismatch",
        culprits,
        summary,
        evidence=evidence,
        fixes=sequence_fixes(state, call),
        where=where,
    )
    return in_users_terms(state, verdict, dict.fromkeys(absent) | dict.fromkeys(waiting, call))


def _cycle_verdict(state: RunState, waits: list[Wait]) -> Verdict:
    cycle = _without_bystanders(waits)
    messages = all(wait.call.is_message for wait in cycle)
    everyone = sorted(rank for wait in cycle for rank in wait.ranks)
    summary = f"{name_ranks(everyone)} wait for each other, and none of them can go on."
    blocked = {rank: wait.call for wait in cycle for rank in wait.ranks}
    skip = None
    if not messages and not any(call.origin in SHARDING for call in blocked.values()):
        skip = skipped_call(state, cycle)
    if messages:  # they are branched on the rank by right, so no side is the odd one
        culprits = everyone
        fixes = [ORDER_MESSAGES]
    elif skip:
        culprits, call = skip
        summary = f"{name_ranks(culprits)} skipped {describe_call(state, call)}, so {summary}"
        fixes = [
            f"Have every member of the group reach the {call.op}{at(call.where)}, with zeros if it "
            "has nothing to add. To skip the call, share that decision with all members first."
        ]
    else:
        culprits = odd_ones(state, [(wait.ranks, wait.call) for wait in cycle])
        fixes = sequence_fixes(state, *(wait.call for wait in cycle))
    if any(wait.call.op in MEETINGS for wait in cycle):
        fixes = [NEW_GROUP_EVERYWHERE]
    first = next(wait.call for wait in cycle if culprits[0] in wait.ranks)
    verdict = finding(
        state,
        "hung",
        "collective-mismatch",
        culprits,
        summary,
        evidence=[describe_wait(state, wait) for wait in waits[:16]],
        fixes=fixes,
        where=first.where,
    )
    if skip:  # the members of a subgroup have no sequence in common with the other ranks
        return verdict
    return in_users_terms(state, verdict, blocked)


def _without_bystanders(waits: list[Wait]) -> list[Wait]:
    """Drop the ranks that nobody waits for: they only queue behind the cycle."""
    while True:
        awaited = {rank for wait in waits for rank in wait.missing}
        kept = [wait for wait in waits if awaited.intersection(wait.ranks)]
        if len(kept) in (0, len(waits)):
            return waits
        waits = kept


def overdue_verdict(state: RunState, hang_timeout: float | None) -> Verdict | None:
    """A wait that has outlasted the script's own timeout, or the user's patience."""
    for wait in state.waits:
        slow = [rank for rank in wait.missing if rank not in state.waiting]
        group = state.groups[wait.call.group]
        fatal = wait.seconds >= group.timeout and not will_give_up(wait.call, wait.seconds)
        if not slow or not (fatal or (hang_timeout and wait.seconds >= hang_timeout)):
            continue
        if fatal:
            timeout = duration(group.timeout)
            limit = f"the group's timeout of {timeout}, which ends the run under torchrun"
        else:
            limit = f"--hang-timeout {hang_timeout:g}"
        where = state.ranks[slow[0]].where
        if state.ranks[slow[0]].suspended:
            doing = "suspended"
        else:
            doing = "busy"
        summary = (
            f"{name_ranks(slow)} kept {name_ranks(wait.ranks)} waiting for longer than {limit}"
        )
        if where:
            summary += f", while {doing} at {where}"
        joining = wait.call.op == "init_process_group"
        fixes = [
            f"Move the slow work{at(where)} before the launch, or share it among the ranks.",
            "If it is meant to take this long, pass a larger `timeout=` to init_process_group "
            "(`ddp_timeout` with Trainer).",
        ]
        if pids := [str(state.ranks[rank].pid) for rank in slow if state.ranks[rank].suspended]:
            fixes = [f"Detach the debugger, or run `kill -CONT {' '.join(pids)}` on its machine."]
        return finding(
            state,
            "hung",
            "rendezvous-failed" if joining else "collective-timeout",
            slow,
            f"{summary}.",
            evidence=[describe_wait(state, wait), *whereabouts(state, slow)],
            fixes=fixes,
        )
    return None
