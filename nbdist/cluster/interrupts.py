"""Pausing ranks that run, and freeing ranks that are blocked."""

import functools

import msgspec

from nbdist.cluster import planning
from nbdist.cluster.sessions.local import Session
from nbdist.common.wording import name_ranks, ranks_that
from nbdist.diagnose.live.aborts import abort_warnings
from nbdist.diagnose.live.waits import out_of_step
from nbdist.errors import NbdistError
from nbdist.protocol import commands as cmd
from nbdist.protocol.events import Notice
from nbdist.protocol.run_events import HangInterrupted

ANSWER_DEADLINE = 3.0
STEP_PATIENCE = 5.0  # at least; a slow training step gets three times its usual length
LINE_PATIENCE = 3.0
RECOVERY_DEADLINE = 45.0


def pause(session: Session) -> None:
    """Stop at an optimizer step that all ranks agree on, or else at the user's next line."""
    if session.gathering:
        session.forget_goal()
        return
    state = session.state
    running = [rank.rank for rank in state.ranks if rank.phase in ("starting", "running")]
    if not running:
        return

    def settled() -> bool:
        return not session.moving and planning.is_settled(state, grace=float("inf"))

    asked = session.request(range(len(state.ranks)), cmd.Pause)
    session.wait(lambda: not asked.pending, ANSWER_DEADLINE)
    paces = [msgspec.convert(r.value, cmd.PauseReply) for r in asked.replies.values() if r.value]
    if any("first_forward" in rank.completed or rank.step for rank in state.ranks) and paces:
        step = max(pace.step for pace in paces)
        if step > 1:
            session.move(running, cmd.Goal(step=step))
        slowest = max(pace.seconds for pace in paces)
        if session.wait(settled, max(STEP_PATIENCE, 3 * slowest)):
            return
    with session.lock:
        movers = [rank for rank in running if rank not in state.waiting]
    session.request(movers, functools.partial(cmd.Pause, at_once=True))
    if not session.wait(settled, LINE_PATIENCE):
        with session.lock:
            busy = [rank.rank for rank in state.ranks if rank.busy]
            session.tell(
                f"Library code is keeping {name_ranks(busy)} busy; the pause comes at the next "
                "stage, optimizer step or line of your own."
            )


def interrupt_cells(session: Session) -> None:
    """Raise KeyboardInterrupt in running cells. Ranks that stay stuck or out of step are freed."""
    state = session.state
    occupied = [rank.rank for rank in state.ranks if rank.cell is not None]
    with session.lock:
        aside = any(state.ranks[rank].phase == "running" for rank in occupied)
    session.request(occupied, functools.partial(cmd.Break, script_too=False))

    def over() -> bool:
        return all(rank.cell is None for rank in state.ranks)

    session.wait(lambda: over() or state.waits, ANSWER_DEADLINE)
    with session.lock:
        blocked = any(state.ranks[rank].cell is not None for rank in state.waiting)
    if blocked and not aside:
        free(session)
    elif session.wait(over, ANSWER_DEADLINE):
        clear_stale_calls(session)
    elif state.status == "hung" and state.abilities.owns_ranks:  # it waits for the script's GPU
        free(session)
    else:
        stuck = [rank.rank for rank in state.ranks if rank.cell is not None]
        raise NbdistError(
            f"The cell on {name_ranks(stuck)} is in native code and cannot be interrupted; "
            f"wait for it, or start again with {planning.restart_hint(state)}."
        )


def clear_stale_calls(session: Session) -> None:
    """A call that did not block, as on NCCL, must not pair with one from a later cell."""
    with session.lock:
        at_rest = all(rank.alive and not rank.busy for rank in session.state.ranks)
        stale = at_rest and not session.state.stopped and out_of_step(session.state)
    if stale and session.state.abilities.owns_ranks:
        free(session)


def free(session: Session) -> None:
    """Cut every group, wait until each rank has come out of its call, and connect them afresh."""
    planning.check_ours(session.spec, "free")
    state, everyone = session.state, range(len(session.state.ranks))

    def give_up(why: str) -> NbdistError:
        return NbdistError(
            f"The group could not be rebuilt, because {why}. The ranks that are alive can be "
            f"inspected; {planning.restart_hint(state)} starts again from the same stage."
        )

    with session.lock:
        planning.check_not_silent(state, everyone)
        in_script = any(rank.phase == "running" for rank in state.ranks)  # and not only in a cell
        if in_script and state.status == "hung" and state.verdict is not None:
            session.record(HangInterrupted(state.verdict))
    # All must know before any cuts, or a rank would take the lost connection for a failure.
    told = session.request(everyone, functools.partial(cmd.Break, script_too=True))
    session.wait(lambda: not told.pending, ANSWER_DEADLINE)
    cut = session.request(everyone, lambda id: cmd.Order(id, "sever"))
    session.wait(
        lambda: not cut.pending and not any(r.busy for r in state.ranks), RECOVERY_DEADLINE
    )
    _restore_weights(session)
    if gone := [rank.rank for rank in state.ranks if not rank.alive]:
        raise give_up(f"{ranks_that(gone, 'is', 'are')} gone")
    if errors := cut.errors:
        raise give_up(f"on {name_ranks(errors)}, {next(iter(errors.values())).message}")
    if stuck := [rank.rank for rank in state.ranks if rank.busy]:
        raise give_up(f"{name_ranks(stuck)} did not come out of native code")
    with session.lock:
        destroyed = sorted({group for rank in state.ranks for group in rank.destroyed})
    joined = session.request(
        everyone, lambda id: cmd.Ask(id, "reconnect", {"attempt": id, "destroyed": destroyed})
    )
    session.wait(lambda: not joined.pending or joined.errors, RECOVERY_DEADLINE)
    if errors := joined.errors:
        raise give_up(f"{name_ranks(errors)} raised {next(iter(errors.values())).message}")
    if joined.pending:
        raise give_up(f"{name_ranks(joined.pending)} did not connect again")
    freed = "The ranks were freed and their groups rebuilt; variables were kept."
    session.record(Notice(freed, repeated=True))


def _restore_weights(session: Session) -> None:
    state = session.state
    with session.lock:
        at_rest = [rank.rank for rank in state.ranks if not rank.busy]
    restored = session.request(at_rest, lambda id: cmd.Ask(id, "restore_weights"))
    session.wait(lambda: not restored.pending, RECOVERY_DEADLINE)
    with session.lock:
        for warning in abort_warnings(state):
            session.tell(warning)
