"""Pure decisions about a run: whom to move, when it has settled, what a cell may do."""

import operator
from collections import Counter
from collections.abc import Iterable

from nbdist.common.wording import name_ranks, ranks_that, sentence
from nbdist.diagnose.live.waits import left_unmatched
from nbdist.errors import NbdistError
from nbdist.launching import LaunchSpec
from nbdist.protocol.breakpoints import CATCH_UP_WITH_OWN
from nbdist.protocol.commands import Goal
from nbdist.protocol.stages import HAPPEN_ONCE
from nbdist.state import RankState, RunState

CATCH_UP_GRACE = CATCH_UP_WITH_OWN + 5.0
FOR_A_LATE_WRITER = 4  # times the grace: another rank may yet write the file that one has missed


def check_ranks(
    ranks: Iterable[int] | None, state: RunState, *, may_come: bool = False
) -> list[int]:
    """With `may_come`, the run has yet to learn how many ranks it has."""
    everyone = range(len(state.ranks))
    try:
        chosen = sorted(set(map(operator.index, everyone if ranks is None else ranks)))
    except TypeError:
        raise NbdistError(
            f"ranks must be a list of numbers, as in [0, 2], not {ranks!r}."
        ) from None
    unknown = [rank for rank in chosen if rank < 0 or not (may_come or rank in everyone)]
    if unknown or not chosen:
        if unknown:
            named = f"no {name_ranks(unknown)}"
        else:
            named = "no rank to run on"
        raise NbdistError(f"There is {named}; this run has {name_ranks(everyone)}.")
    return chosen


def check_step(until_step: object) -> None:
    if until_step is not None and type(until_step) is not int:
        raise NbdistError(f"until_step must be an int, not {until_step!r}.")


def check_ours(spec: LaunchSpec, verb: str) -> None:
    if spec.recorded:
        raise NbdistError(
            f"This is a recording, which has no ranks to {verb}; start the run with %dist_launch."
        )
    if not spec.abilities.owns_ranks:
        raise NbdistError(
            f"nbdist only watches these processes, and does not {verb} them; "
            "use whatever started them, or run the script with %dist_launch."
        )


def check_movable(spec: LaunchSpec, state: RunState) -> None:
    if spec.program.kind == "idle":
        raise NbdistError("These ranks have no script to step through; run cells with %%dist.")
    if interrupted := [r.rank for r in state.ranks if r.pause and r.pause.reason == "broken off"]:
        raise NbdistError(
            f"The script was interrupted in a collective on {name_ranks(interrupted)}, so it can "
            f"be inspected but not continued; {restart_hint(state)} runs it again."
        )
    check_no_cell(state, range(len(state.ranks)))


def check_paused(state: RunState) -> None:
    if not any(rank.phase == "paused" for rank in state.ranks):
        way_out = "%dist_interrupt" if state.status == "running" else "%dist_restart"
        raise NbdistError(
            f"No rank is paused, since the run is {state.status}; use {way_out} first."
        )


def check_no_cell(state: RunState, ranks: Iterable[int]) -> None:
    if occupied := [rank for rank in ranks if state.ranks[rank].cell is not None]:
        subject = sentence(ranks_that(occupied, "is", "are"))
        raise NbdistError(f"{subject} still in an earlier cell; free them with %dist_interrupt.")


def check_not_silent(state: RunState, ranks: Iterable[int]) -> None:
    if silent := sorted(silent_ranks(state).intersection(ranks)):
        raise NbdistError(
            f"{sentence(ranks_that(silent, 'waits', 'wait'))} for the GPU in native code that "
            "holds the GIL, so no Python can run there. %dist_stacks shows where; other ranks can "
            f"be inspected with -r, and {restart_hint(state)} starts again."
        )


def silent_ranks(state: RunState) -> set[int]:
    """Those that will not answer until a collective ends."""
    return {rank for rank in state.waiting if state.ranks[rank].silent}


def is_at_a_line(rank: RankState) -> bool:
    return rank.pause is not None and rank.pause.reason in ("breakpoint", "line")


def standing_ranks(state: RunState) -> list[int]:
    """Those whose frames can be read, and first those that the user will want to see."""
    waiting = state.waiting if state.status != "running" else set()
    culprits = {*state.failed_ranks[:1], *(r.rank for r in state.ranks if is_at_a_line(r))}
    awake = (rank for rank in state.ranks if rank.alive and not (rank.silent or rank.suspended))
    hung = state.status == "hung"
    still = [rank for rank in awake if hung or not rank.busy or rank.rank in waiting]
    return [r.rank for r in sorted(still, key=lambda r: (r.rank not in culprits, r.busy))]


def is_stalled(state: RunState) -> bool:
    """Whether the work that is queued on some GPU may never end."""
    return bool(state.waits or state.status in ("hung", "failed") or left_unmatched(state))


def restart_hint(state: RunState) -> str:
    return " ".join(["%dist_restart", *state.common_stages[-1:]])


def ranks_to_move(state: RunState, goal: Goal) -> list[int]:
    """Ranks that are ahead stay where they are while the others can catch up."""
    live = [rank for rank in state.ranks if rank.phase in ("starting", "running", "paused")]
    if goal.stage in HAPPEN_ONCE and all(goal.stage in rank.completed for rank in state.ranks):
        if all(
            r.pause and r.pause.reason == "stage" and r.completed[-1:] == [goal.stage]
            for r in state.ranks
        ):
            return []
        raise NbdistError(
            f"The ranks are past {goal.stage}; %dist_restart {goal.stage} runs them there again."
        )
    if goal.stage is not None:
        staying = {r.rank for r in live if r.phase == "paused" and r.completed[-1:] == [goal.stage]}
    elif goal.any_stage:
        staying = _ahead(live)
    else:
        staying = set()
    awaited = {rank for wait in state.waits for rank in wait.missing}
    if len(staying) == len(live) or staying & awaited:
        staying = set()
    return [rank.rank for rank in live if rank.rank not in staying]


def _ahead(ranks: list[RankState]) -> set[int]:
    paused = [rank for rank in ranks if rank.phase == "paused"]
    histories = [Counter(history) for history in {tuple(rank.completed) for rank in paused}]
    return {r.rank for r in paused if any(other < Counter(r.completed) for other in histories)}


def is_settled(state: RunState, grace: float) -> bool:
    """Whether nothing more will happen by itself, or there is something to say at once.

    After a failure or a breakpoint, the other ranks get `grace` seconds to show where they end up.
    """
    lost = state.lost_nodes and state.status == "failed"
    if lost or any(node.failure for node in state.nodes.values()):
        return True
    if state.job is not None:
        if state.job.refusal or not (state.job_goes_on or state.ranks):
            return True
        if state.job_goes_on and all(rank.phase == "finished" for rank in state.ranks):
            return False
        if not state.job_goes_on and state.status == "failed":
            return True
    if all(rank.phase == "absent" for rank in state.ranks):
        return False
    if state.verdict is not None and state.verdict.outcome == "hung" and not state.verdict.freed:
        return True
    busy = {rank.rank for rank in state.ranks if rank.busy}
    if busy <= _held_up(state, busy):
        return True
    if any(state.file_races.failed_at(r, state.ranks[r].where) for r in state.failed_ranks[:1]):
        grace *= FOR_A_LATE_WRITER
    alarms = [state.ranks[rank].phase_since for rank in state.failed_ranks[:1]]
    for rank in state.ranks:
        if rank.pause and rank.pause.reason == "breakpoint":
            alarms.append(rank.phase_since + (CATCH_UP_GRACE if rank.pause.hit else 0))
    return any(state.now - since > grace for since in alarms)


def _held_up(state: RunState, busy: set[int]) -> set[int]:
    """The ranks that wait, perhaps through others, for one that is paused or has failed."""
    held = {r.rank for r in state.ranks if r.rank not in busy and r.phase != "finished"}
    while True:
        more = {r for wait in state.waits if held.intersection(wait.missing) for r in wait.ranks}
        if more <= held:
            return held
        held |= more


def collective_refusal(state: RunState) -> str | None:
    """Why a cell's collective could pair with one of the script's own."""
    if gone := [rank.rank for rank in state.ranks if not rank.alive]:
        return f"A collective is refused, since {ranks_that(gone, 'is', 'are')} gone."
    inside = [rank.rank for rank in state.ranks if rank.busy]
    wait = next(iter(state.waits or left_unmatched(state)), None)
    if not inside and wait is None:
        return None
    if wait:
        doing = f"inside the script's own {wait.call.op}"
        busy_ranks = list(wait.ranks)
    else:
        doing = "still running the script"
        busy_ranks = list(inside)
    return (
        f"A collective is refused while {ranks_that(busy_ranks, 'is', 'are')} "
        f"{doing}: it could pair with the script's. Step on, or free them with %dist_interrupt."
    )


def cell_is_stuck(state: RunState, pending: set[int]) -> bool:
    """Whether the ranks that are still in a cell can never come out of it by themselves."""
    if pending <= silent_ranks(state):
        return True
    in_place = all(state.ranks[rank].phase != "running" for rank in pending)
    return in_place and all(rank in state.stuck for rank in pending)
