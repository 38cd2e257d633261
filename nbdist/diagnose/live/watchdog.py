"""An attached job keeps torch's NCCL watchdog, which aborts a rank and tells only its stderr."""

import signal

from nbdist.diagnose.live.waits import left_unmatched
from nbdist.state import RankState, RunState


def may_be_watchdogs_doing(state: RunState, rank: RankState) -> bool:
    attached = not state.abilities.owns_ranks
    aborted = rank.exit is not None and rank.exit.code == -signal.SIGABRT
    return attached and aborted and any(call.enqueued for call in rank.collectives)


def aborted_while_waiting(state: RunState) -> set[int]:
    """The ranks that it ended in a call which a peer never joined. They are that peer's victims."""
    aborted = {
        rank for rank in state.failed_ranks if may_be_watchdogs_doing(state, state.ranks[rank])
    }
    if not aborted:
        return set()
    unmatched = {(wait.call.group, wait.call.seq) for wait in left_unmatched(state)}
    calls = {rank: state.ranks[rank].last_waited_in for rank in aborted}
    return {rank for rank, call in calls.items() if call and (call.group, call.seq) in unmatched}
