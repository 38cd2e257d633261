"""Verdicts on calls that every member has joined, and that still do not end."""

from nbdist.common.grouping import group_by_value
from nbdist.common.units import duration
from nbdist.common.wording import name_ranks, ranks_that
from nbdist.diagnose.live.findings import describe_call, finding
from nbdist.diagnose.live.hangs import whereabouts
from nbdist.diagnose.live.waits import CERTAIN_AFTER
from nbdist.protocol.records import Collective
from nbdist.protocol.verdict import Verdict
from nbdist.state import RankState, RunState
from nbdist.state.rank import lane


def standstill_verdict(state: RunState, hang_timeout: float | None) -> Verdict | None:
    return _nccl_error(state) or _stuck_on_gpus(state, hang_timeout) or _stuck(state, hang_timeout)


def _stood(state: RunState, rank: RankState) -> float:
    if rank.blocked_since is None:
        return 0.0
    return state.now - rank.blocked_since


def time_limit(state: RunState, group: str, hang_timeout: float | None) -> float:
    timeout = state.groups[group].timeout
    return min(timeout, hang_timeout or timeout)


def _gpu_positions(state: RunState, ranks: list[RankState]) -> list[str]:
    calls = group_by_value(
        {r.rank: describe_call(state, r.unfinished) for r in ranks if r.unfinished}
    )
    return [f"{name_ranks(members)}: the GPU is in {call}" for call, members in calls.items()]


def _transport_verdict(
    state: RunState, call: Collective, summary: str, evidence: list[str]
) -> Verdict:
    return finding(
        state,
        "hung",
        "nccl-transport",
        [],
        summary,
        evidence=[*evidence, *whereabouts(state, range(len(state.ranks)))],
        confidence="likely",
        where=call.where,
        stage=call.position or None,
    )


def _nccl_error(state: RunState) -> Verdict | None:
    """Under torchrun, torch's watchdog ends the process for it."""
    failed = [r for r in state.ranks if r.nccl_error and _stood(state, r) >= CERTAIN_AFTER]
    if not failed or (call := failed[0].unfinished) is None:
        return None
    said = [line for line in failed[0].output.lines() if "NCCL error" in line or "WARN" in line]
    summary = (
        f"NCCL reported an error on {name_ranks(rank.rank for rank in failed)} in "
        f"{describe_call(state, call)}, which ends the run under torchrun."
    )
    return _transport_verdict(state, call, summary, said[-1:])


def _stuck_on_gpus(state: RunState, hang_timeout: float | None) -> Verdict | None:
    """Ranks that wait for an absent peer are left out, and so are those whose GPUs are idle."""
    waiting = state.waiting
    stuck = [r for r in state.ranks if r.unfinished and not r.suspended and r.rank not in waiting]
    for rank in stuck:
        call = rank.unfinished
        if call is None or call.group not in state.groups:
            continue
        limit = time_limit(state, call.group, hang_timeout)
        stood = min(_stood(state, rank), _since_last_call(state, call))
        if stood < limit or _some_rank_is_past(state, call):
            continue
        summary = (
            f"No rank is missing from {describe_call(state, call)}, yet after {duration(limit)} "
            f"{ranks_that([r.rank for r in stuck], 'is', 'are')} still in it."
        )
        return _transport_verdict(state, call, summary, _gpu_positions(state, stuck))
    return None


def _since_last_call(state: RunState, call: Collective) -> float:
    """Until the last member came, the others waited for it and not for the transport."""
    members = set(state.groups[call.group].ranks)
    if call.is_message and call.peer is not None:
        members = {call.peer}
    calls_at = (rank.last_call_at for rank in state.ranks if rank.rank in members)
    return state.now - max(calls_at, default=0.0)


def _some_rank_is_past(state: RunState, call: Collective) -> bool:
    """Then the call did complete, and a rank that seems to be in it is busy with later work."""
    if call.is_message:
        return False
    reached = (rank.unfinished for rank in state.ranks if rank.unfinished and not rank.silent)
    return any(lane(other) == lane(call) and other.seq > call.seq for other in reached)


def _stuck(state: RunState, hang_timeout: float | None) -> Verdict | None:
    """In a call that blocks its caller."""
    if state.waits or not all(r.collectives and r.blocked_since is not None for r in state.ranks):
        return None
    call = state.ranks[0].collectives[-1]
    shortest = min(_stood(state, rank) for rank in state.ranks)
    if call.enqueued or shortest < time_limit(state, call.group, hang_timeout):
        return None
    joining = call.op == "init_process_group"
    return finding(
        state,
        "hung",
        "rendezvous-failed" if joining else "insufficient-evidence",
        [],
        f"Every rank has joined {describe_call(state, call)}, but none of them makes progress.",
        evidence=whereabouts(state, range(len(state.ranks))),
        confidence="likely" if joining else "unknown",
        where=call.where,
        stage=state.ranks[0].position,
    )
