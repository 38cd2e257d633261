"""The verdict on the dumps of torch's flight recorder."""

from dataclasses import dataclass

from msgspec.structs import replace

from nbdist.common.grouping import group_by_value
from nbdist.common.wording import name_ranks, ranks_that
from nbdist.diagnose.live.findings import describe_call, finding
from nbdist.diagnose.live.hangs import deadlock_verdict, describe_wait
from nbdist.diagnose.live.mismatches import difference, mismatch_verdict
from nbdist.diagnose.live.waits import missing_from
from nbdist.protocol.records import Collective
from nbdist.protocol.verdict import Outcome, Verdict
from nbdist.state import RunState, Wait

JUST_MADE = 1.0  # seconds; a dump of a healthy job has calls under way too

_PASS_ALL = "Pass the dumps of all ranks, from every machine."


@dataclass(frozen=True)
class RankDump:
    unfinished: list[Collective]  # oldest first
    seconds: float  # from the first of those, or else from its last call, to the dump


def judge_dumps(state: RunState, dumps: dict[int, RankDump]) -> Verdict:
    """`state` has the calls of the ranks that left a dump."""
    verdict = _mismatch(state, dumps) or _wait(state, dumps)
    without = [rank.rank for rank in state.ranks if rank.rank not in dumps]
    notes = [f"There is no dump of {name_ranks(without)}"] if without else []
    if verdict is None:
        checked = [f"The last collectives of {name_ranks(dumps)}", *notes]
        checked.append("Not recorded: gloo's sends and recvs, and calls that are still connecting")
        summary = "Every collective in the dumps has ended."
        return Verdict(outcome="ok", summary=summary, checked=checked)
    return replace(verdict, stage=None, evidence=[*verdict.evidence, *notes])


def _may_be_open(state: RunState, rank: int, dump: RankDump) -> list[Collective]:
    """gloo records a call that has timed out as ended, like any other."""
    last = list(state.ranks[rank].collectives)[-1:]
    return dump.unfinished or [call for call in last if not call.enqueued]


def _mismatch(state: RunState, dumps: dict[int, RankDump]) -> Verdict | None:
    for pairing in state.matcher.disagreements:
        is_open = (call in _may_be_open(state, r, dumps[r]) for r, call in pairing.items())
        if difference(pairing) and any(is_open):
            return mismatch_verdict(state, pairing, "hung")
    return None


def _wait(state: RunState, dumps: dict[int, RankDump]) -> Verdict | None:
    first: dict[int, tuple[Collective, tuple[int, ...]]] = {}
    for rank, dump in dumps.items():
        for call in _may_be_open(state, rank, dump):
            missing = tuple(r for r in missing_from(state, rank, call) if r in dumps)
            if missing:
                first[rank] = call, missing
                break
    waits = [
        Wait(tuple(ranks), call, missing, deadlocked=first.keys() >= set(missing))
        for (call, missing), ranks in group_by_value(first).items()
    ]
    outcome: Outcome = "hung"
    if max(dump.seconds for dump in dumps.values()) < JUST_MADE:
        outcome = "suspect"
    for wait in waits:
        if not wait.deadlocked:
            return _late(state, waits, wait, outcome)
    state.waits = waits
    return deadlock_verdict(state) or _none_missing(state, dumps, outcome)


def _late(state: RunState, waits: list[Wait], wait: Wait, outcome: Outcome) -> Verdict:
    waiting = {rank for other in waits for rank in other.ranks}
    late = [rank for rank in wait.missing if rank not in waiting]
    last = {r: call for r in late for call in list(state.ranks[r].collectives)[-1:]}
    evidence = [describe_wait(state, other) for other in waits[:16]]
    evidence += [
        f"The last call of {name_ranks(ranks)} was {describe_call(state, call)}"
        for call, ranks in group_by_value(last).items()
    ]
    if outcome == "suspect":
        evidence.append("The call was under a second old, so the job may only have been running")
    return finding(
        state,
        outcome,
        "collective-timeout",
        late,
        f"{name_ranks(late)} never made {describe_call(state, wait.call)}, in which "
        f"{ranks_that(wait.ranks, 'waits', 'wait')}.",
        evidence=evidence,
        fixes=[
            f"Look at what {name_ranks(late)} did after that last call: a skipped call, fewer "
            "batches, slow work, or an error in its log.",
            "Next: while the job hangs, `%dist_inspect` shows the line that each rank is at.",
        ],
        confidence="likely",
        where=wait.call.where,
    )


def _none_missing(state: RunState, dumps: dict[int, RankDump], outcome: Outcome) -> Verdict | None:
    """Every rank with a dump has made the calls that have not ended."""
    stuck = {rank: dump.unfinished[0] for rank, dump in dumps.items() if dump.unfinished}
    if not stuck:
        return None
    rank, call = next(iter(stuck.items()))
    waiting = f"{ranks_that(stuck, 'waits', 'wait')} in {describe_call(state, call)}"
    silent = missing_from(state, rank, call)
    if outcome == "hung" and 0 < len(silent) <= len(dumps):
        summary = f"{waiting}, and {name_ranks(silent)} left no dump, as a rank that has died."
        fixes = [_PASS_ALL, f"If there is no other, look in the log of {name_ranks(silent)}."]
        return finding(
            state, outcome, "collective-timeout", silent, summary,
            fixes=fixes, confidence="likely", where=call.where,
        )  # fmt: skip
    if outcome == "hung" and call.enqueued and not silent:
        summary = f"{waiting}, though no rank is missing from it."
        return finding(
            state, outcome, "nccl-transport", [], summary, confidence="likely", where=call.where
        )
    summary = f"{waiting}, and the dumps do not show why."
    return finding(
        state, "suspect", "insufficient-evidence", [], summary,
        fixes=[_PASS_ALL], confidence="unknown", where=call.where,
    )  # fmt: skip
