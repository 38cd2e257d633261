"""Verdicts that only attached processes need: nbdist sees neither all of them, nor how they end."""

import re

from msgspec.structs import replace

from nbdist.common.grouping import group_by_value
from nbdist.common.units import duration
from nbdist.common.wording import at, name_ranks, rank_list, ranks_that, sentence
from nbdist.diagnose.causes import is_victim_error
from nbdist.diagnose.live.findings import describe_call, finding, first_notes
from nbdist.diagnose.live.hangs import describe_wait, whereabouts
from nbdist.diagnose.live.nodes import only_victim_errors
from nbdist.diagnose.live.standstills import time_limit
from nbdist.diagnose.live.waits import left_unmatched
from nbdist.diagnose.live.watchdog import aborted_while_waiting
from nbdist.protocol.nodes import Caller, ExitedUnobserved
from nbdist.protocol.verdict import Verdict
from nbdist.state import JoinStatus, RunState

MOST_CALLERS = 8

_TIMED_OUT = re.compile(
    r"Timed out (waiting|after)|[Oo]peration timed out|wait timeout after|operation timeout"
)


def attached_verdict(state: RunState, hang_timeout: float | None) -> Verdict | None:
    if state.abilities.sees_exit_status:
        return None
    if state.join_status is None:  # a job's own ranks
        return _vanished(state)
    return _vanished(state) or _timed_out(state) or _unseen(state, state.join_status, hang_timeout)


def with_callers(state: RunState, verdict: Verdict) -> Verdict:
    """Add from which threads, and on which GPUs, the ranks call their collectives."""
    callers = {rank.rank: notes for rank in state.ranks if (notes := rank.noted(Caller))}
    threads = {rank: note for rank, notes in callers.items() for note in notes if note.thread}
    calls = group_by_value({rank: _off_main(note) for rank, note in threads.items()})
    evidence = [sentence(f"{ranks_that(r, 'calls', 'call')} {text}") for text, r in calls.items()]
    if state.device == "cuda":
        devices = group_by_value({rank: _device(notes[-1]) for rank, notes in callers.items()})
        evidence += [sentence(f"{name_ranks(ranks)}: {text}") for text, ranks in devices.items()]
    return replace(verdict, evidence=[*verdict.evidence, *evidence[:MOST_CALLERS]])


def thread_notice(caller: Caller) -> str | None:
    """A barrier has no tensor to take its GPU from."""
    if caller.thread is None or caller.op != "barrier":
        return None
    return (
        f"The job calls {_off_main(caller)}. A new thread's current GPU is cuda:0, so with NCCL "
        "pass device_ids to barrier, or call torch.cuda.set_device in that thread."
    )


def _off_main(caller: Caller) -> str:
    pool = re.sub(r"[-_\d]+( \(.*)?$", "", caller.thread or "")
    return f"{caller.op}{at(caller.where)} from a worker thread ({pool})"


def _device(caller: Caller) -> str:
    visible = "unset" if caller.visible is None else repr(caller.visible)
    return f"{caller.gpu or 'no GPU'} is current, and CUDA_VISIBLE_DEVICES is {visible}"


def _vanished(state: RunState) -> Verdict | None:
    """Ray also ends healthy workers with no report, so it counts only if others are affected."""
    gone = {r: n for r, n in first_notes(state, ExitedUnobserved).items() if state.ranks[r].exit}
    if aborted := aborted_while_waiting(state):  # the job's launcher then ends the other ranks
        first_abort = min(state.ranks[rank].phase_since for rank in aborted)
        gone = {r: note for r, note in gone.items() if state.ranks[r].phase_since < first_abort}
    if not gone or not only_victim_errors(state):
        return None
    waits = [wait for wait in state.waits if gone.keys() & wait.missing]
    if not waits and not state.failed_ranks:
        return None
    ranks = sorted(gone, key=lambda rank: state.ranks[rank].phase_since)[:1]
    oom_kill = gone[ranks[0]].oom_kill
    evidence = [describe_wait(state, wait) for wait in waits]
    if state.failed_ranks:
        evidence.append(f"{name_ranks(state.failed_ranks)} then lost the connection")
    if oom_kill:
        evidence.append("The kernel's count of OOM kills rose as it ended")
    return finding(
        state,
        "failed",
        "host-oom" if oom_kill else "external-signal",
        ranks,
        f"{name_ranks(ranks)} (pid {state.ranks[ranks[0]].pid}) exited without reporting: it was "
        "killed, or called os._exit.",
        evidence=evidence,
        confidence="likely",
    )


def _timed_out(state: RunState) -> Verdict | None:
    """The job keeps its own timeouts, and the rank that raises one is the victim."""
    messages = {r.rank: r.failure.error.message for r in state.ranks if r.failure}
    victims = {rank for rank, message in messages.items() if _TIMED_OUT.search(message)}
    victims |= aborted_while_waiting(state)
    if not victims or any(
        not is_victim_error(messages.get(r, "")) for r in set(state.failed_ranks) - victims
    ):
        return None
    for wait in left_unmatched(state):
        if victims.intersection(wait.ranks) and not _has_left(state, wait.missing):
            return finding(
                state,
                "failed",
                "collective-timeout",
                wait.missing,
                f"{name_ranks(wait.missing)} did not join {describe_call(state, wait.call)} before "
                f"{name_ranks(victims)} timed out there.",
                evidence=whereabouts(state, wait.missing),
            )
    return None


def _has_left(state: RunState, ranks: tuple[int, ...]) -> bool:
    """Whether one of them ran to its end. Such a rank is absent rather than late."""
    absent = (state.ranks[rank] for rank in ranks)
    return any(rank.phase == "finished" and not rank.noted(ExitedUnobserved) for rank in absent)


def _unseen(state: RunState, join_status: JoinStatus, hang_timeout: float | None) -> Verdict | None:
    """A long wait in a group some of whose members never attached."""
    if state.failed_ranks or state.waits or not join_status.unseen:
        return None
    for rank in state.ranks:
        call = rank.collectives[-1] if rank.collectives else None
        if call is None or rank.blocked_since is None or call.group not in join_status.unseen:
            continue
        limit = time_limit(state, call.group, hang_timeout)
        if state.now - rank.blocked_since < limit or (call.enqueued and not hang_timeout):
            continue
        members, joining = join_status.unseen[call.group], call.op == "init_process_group"
        absent = {other.rank for other in state.ranks if other.phase == "absent"}
        waiting = state.groups[call.group].ranks
        summary = (
            f"{ranks_that(waiting, 'waits', 'wait')} in {describe_call(state, call)}, and that "
            f"group's {name_ranks(members)} never attached."
        )
        evidence = [f"The wait has lasted for more than {duration(limit)}"]
        if joining:
            return finding(
                state,
                "hung",
                "rendezvous-failed",
                [member for member in members if member in absent],
                summary,
                evidence=evidence,
                confidence="likely",
                where=call.where,
                stage=rank.position,
            )
        return finding(
            state,
            "hung",
            "insufficient-evidence",
            [],
            summary,
            evidence=evidence,
            fixes=[f"Attach the group's members {rank_list(members)} as well."],
            confidence="unknown",
            where=call.where,
            stage=rank.position,
        )
    return None
