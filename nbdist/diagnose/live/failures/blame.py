"""Which ranks broke of themselves, and with which error. The others are their victims."""

import signal
from collections.abc import Iterator

from nbdist.common.wording import at
from nbdist.diagnose.live.failures.case import Case, chain, is_victims_text, recognised, text_of
from nbdist.diagnose.live.findings import describe_call
from nbdist.diagnose.live.mismatches import first_mismatch
from nbdist.diagnose.live.watchdog import aborted_while_waiting
from nbdist.protocol.events import ThreadFailed, Unwinding
from nbdist.protocol.evidence import AboutToExit, Swallowed
from nbdist.protocol.records import Error
from nbdist.state import RankState, RunState


def culprits(state: RunState) -> list[Case]:
    """In the order of their reports, but first those that left the group before they reported."""
    victims = aborted_while_waiting(state)
    broken = [
        state.ranks[r] for r in state.failed_ranks if r not in victims or state.ranks[r].failure
    ]
    cases = [_own_failure(state, rank) for rank in broken]
    for rank in state.ranks:
        if rank.rank not in state.failed_ranks:
            cases.append(held_back(state, rank) or _left_with_error(state, rank))
    found = [case for case in cases if case is not None]
    return sorted(found, key=lambda case: not any(n.error for n in case.rank.noted(AboutToExit)))


def _own_failure(state: RunState, rank: RankState) -> Case | None:
    if rank.failure is not None:
        return _raised(state, rank, rank.failure.error, rank.failure.position)
    exits = [note for note in rank.noted(AboutToExit) if note.how != "destroy_process_group"]
    if exits and (note := exits[-1]).error is not None:
        return _raised(state, rank, note.error, note.position, f"It then called {note.how}")
    death = Case(state, rank, None, rank.position)
    aborted = rank.exit is not None and rank.exit.code == -signal.SIGABRT
    if aborted and (case := held_back(state, rank)):
        return case
    if aborted and is_victims_text(death.output):
        return None
    return death


def _raised(
    state: RunState, rank: RankState, error: Error, stage: str, aftermath: str | None = None
) -> Case | None:
    root = root_error(error)
    if root is None:
        return None
    if root is not error:
        aftermath = f"That led to {text_of(error).strip().splitlines()[0][:200]}"
    return Case(state, rank, root, stage, aftermath)


def root_error(error: Error) -> Error | None:
    """The error of a chain that says most, or None if it all began with a peer's failure."""
    *_, first = chain(error)
    if is_victims_text(text_of(first)) and _from_torch(first):
        return None
    while error.cause is not None and _only_reports(error, error.cause):
        error = error.cause
    return error


def _from_torch(error: Error) -> bool:
    """A download's "Connection reset by peer" is a rank's own failure."""
    return error.type == "RuntimeError" or error.type.startswith(("Dist", "Rendezvous"))


def _only_reports(error: Error, cause: Error) -> bool:
    """Whether `error` merely came of cleaning up after `cause`, or of passing it on."""
    if error.type == "SystemExit":
        return not (error.frames and error.frames[-1].file.endswith("argparse.py"))
    if is_victims_text(text_of(error)) and _from_torch(error):
        return True
    passed_on = bool(error.frames) and error.frames[-1].code.startswith("raise ")
    if not passed_on or recognised(text_of(error)) is not None:
        return False
    caught_by_user = bool(cause.frames) and cause.frames[0].user
    came_from_deeper = sum(frame.user for frame in cause.frames) > 1
    return (caught_by_user and came_from_deeper) or recognised(text_of(cause)) is not None


def held_back(state: RunState, rank: RankState) -> Case | None:
    """`finally: dist.barrier()` keeps an error from getting out, and looks like a mismatch."""
    for note in rank.noted(Unwinding)[-1:]:
        paired = first_mismatch(state) or {}
        stuck = rank.rank in state.stuck or not rank.alive
        last = bool(rank.collectives) and rank.collectives[-1] == note.call
        if (stuck and last) or (paired.get(rank.rank) == note.call and state.failed_ranks):
            call = describe_call(state, note.call)
            aftermath = f"While handling it, the rank called {call}, which its peers never reach"
            return _raised(state, rank, note.error, note.position, aftermath)
    return None


def _left_with_error(state: RunState, rank: RankState) -> Case | None:
    """It closed its connections in `except` or `finally`, so its victims may report first."""
    harmed = state.failed_ranks or any(rank.rank in w.missing for w in state.waits if w.deadlocked)
    for note in rank.noted(AboutToExit)[-1:]:
        if note.error is not None and harmed:
            aftermath = f"While handling it, the rank called {note.how} at {note.where}"
            return _raised(state, rank, note.error, note.position, aftermath)
    return None


def swallowed(state: RunState, ranks: list[int]) -> Iterator[Case]:
    """The ranks that stopped after an error, and have completed no collective since."""
    for rank in (state.ranks[index] for index in ranks):
        note = caught_alone(state, rank)
        if note is None or not note.gives_up:
            continue
        *_, before, last = None, None, *rank.collectives
        if rank.phase == "finished" and note.last == last:
            then = "finished without its peers"
        elif last is not None and note.last == before and not last.guarded:
            then = f"went on to {describe_call(state, last)}"
        else:
            continue
        aftermath = f"The script caught that{at(note.handler)}, and {then}"
        if case := _raised(state, rank, note.error, note.position, aftermath):
            yield case


def caught_alone(state: RunState, rank: RankState) -> Swallowed | None:
    """The latest error of its own that a rank caught, and that some other rank did not."""

    def caught_by(other: RankState, error: Error) -> bool:
        return any(note.error.frames == error.frames for note in other.noted(Swallowed))

    for note in reversed(rank.noted(Swallowed)):
        if root_error(note.error) and not all(caught_by(r, note.error) for r in state.ranks):
            return note
    return None


def dead_threads(state: RunState, ranks: list[int]) -> Iterator[Case]:
    """The first thread that died on each of these ranks."""
    for rank in (state.ranks[index] for index in ranks):
        for note in rank.noted(ThreadFailed)[:1]:
            aftermath = f"That ended the thread {note.thread!r}, and the main thread was not told"
            if case := _raised(state, rank, note.error, note.position, aftermath):
                yield case
