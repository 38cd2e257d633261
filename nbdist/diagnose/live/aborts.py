"""What freeing the ranks has done to their tensors."""

from nbdist.common.grouping import group_by_value
from nbdist.common.wording import at, name_ranks
from nbdist.protocol.events import CallAborted, WeightsRestored
from nbdist.state import RankState, RunState


def abort_warnings(state: RunState) -> list[str]:
    damage = group_by_value(
        {rank.rank: _damage(rank) for rank in state.ranks if rank.noted(CallAborted)}
    )
    return [f"On {name_ranks(ranks)}, {text}" for text, ranks in damage.items()]


def script_was_aborted(state: RunState) -> bool:
    """As opposed to a cell."""
    return any(note.call.position for rank in state.ranks for note in rank.noted(CallAborted))


def _damage(rank: RankState) -> str:
    aborts = rank.noted(CallAborted)
    call = aborts[-1].call
    event = f"{call.op}{at(call.where)} was aborted, and the work that was queued behind it ran"
    if len(rank.noted(WeightsRestored)) == len(aborts):
        return (
            f"{event}. The weights were put back as they were before it; its result, the "
            "gradients and the optimizer's state may be corrupt."
        )
    reasons = [abort.no_backup for abort in aborts if abort.no_backup]
    if reasons:
        reason = reasons[-1]
    else:
        reason = "the rank has not stopped"
    return (
        f"{event}. Its result and all that depends on it may be corrupt, any weights included, so "
        f"do not save them. No weights were put back, because {reason}."
    )
