"""Stages of a pipeline whose schedules or messages do not fit each other."""

from collections import defaultdict

from nbdist.common.grouping import group_by_value
from nbdist.common.wording import at, ranks_that
from nbdist.diagnose.live.findings import finding
from nbdist.diagnose.shared.minority import minority
from nbdist.protocol.loaders import ShortBatch
from nbdist.protocol.parallelism import Microbatches
from nbdist.protocol.records import Drawn
from nbdist.protocol.verdict import Outcome, Verdict
from nbdist.state import RankState, RunState
from nbdist.state.matcher import Pairing
from nbdist.state.rank import lane

RECENT_CALLS = 64  # an error that comes later than this has another cause


def microbatch_verdict(state: RunState) -> Verdict | None:
    """The error or the hang that follows says nothing of the counts."""
    if not (state.failed_ranks or state.stuck):
        return None
    schedules: dict[tuple[str, int], dict[int, Microbatches]] = defaultdict(dict)
    for rank in state.ranks:
        for index, note in enumerate(rank.noted(Microbatches)):
            schedules[note.group, index][rank.rank] = note
    for notes in schedules.values():
        counts = {rank: note.count for rank, note in notes.items()}
        if len(camps := group_by_value(counts)) > 1:
            odd = minority(counts) or sorted(counts)[1:]  # in a tie, the first stage is the usual
            told = (f"{ranks_that(ranks, 'has', 'have')} {n}" for n, ranks in camps.items())
            where = notes[odd[0]].where
            return finding(
                state,
                "failed" if state.failed_ranks else "hung",
                "collective-mismatch",
                odd,
                f"The pipeline's stages have different numbers of microbatches: {', '.join(told)}.",
                fixes=[f"Give the schedule{at(where)} the same n_microbatches on every stage."],
                where=where,
            )
    return None


def short_batch_verdict(state: RunState, pairing: Pairing | None) -> Verdict | None:
    """A stage fails on a message of an unexpected size, with an error that does not say so."""
    if not state.failed_ranks:
        return None
    rank = state.ranks[state.failed_ranks[0]]
    recent = list(rank.collectives)[-RECENT_CALLS:]
    if pairing is not None and pairing.get(rank.rank) in recent:
        return resized_message_verdict(state, pairing, "failed")
    error = rank.failure.error if rank.failure else None
    if error is None or not error.frames or "/pipelining/" not in error.frames[-1].file:
        return None
    if short := _short_batch(rank, rank.drawn):
        return _short_verdict(
            state, "failed", rank.rank, short, [f"{error.type}: {error.message[:300]}"]
        )
    return None


def resized_message_verdict(state: RunState, pairing: Pairing, outcome: Outcome) -> Verdict | None:
    """The sender's tensor has changed its shape, and the receiver's buffer has kept the old one."""
    ends = {call.op: (rank, call) for rank, call in pairing.items()}
    if ends.keys() != {"send", "recv"}:
        return None
    (sender, sent), (receiver, expected) = ends["send"], ends["recv"]
    earlier = (
        c for c in state.ranks[sender].collectives if lane(c) == lane(sent) and c.seq < sent.seq
    )
    if sent.shapes == expected.shapes or not any(c.shapes == expected.shapes for c in earlier):
        return None
    change = (
        f"rank {sender} sends {list(sent.shapes[0])}{at(sent.where)}, and rank {receiver} still "
        f"receives into {list(expected.shapes[0])}{at(expected.where)}"
    )
    if short := _short_batch(state.ranks[sender], sent.drawn):
        return _short_verdict(state, outcome, sender, short, [change])
    fixes = [
        "Pad every batch to the shape of the first, or send each tensor's shape ahead of it.",
    ]
    if sent.shapes[0][1:] == expected.shapes[0][1:] and sent.shapes < expected.shapes:
        fixes.insert(0, "If this is a short last batch, drop it, as `drop_last=True` does.")
    return finding(
        state,
        outcome,
        "collective-mismatch",
        [sender],
        f"A message between the stages has changed its shape: {change}.",
        evidence=["nbdist did not see why the shape changed"],
        fixes=fixes,
        confidence="likely",
        where=sent.where,
    )


def _short_batch(rank: RankState, drawn: Drawn) -> ShortBatch | None:
    notes = reversed(rank.noted(ShortBatch))
    return next((note for note in notes if note.number == drawn[0]), None)


def _short_verdict(
    state: RunState, outcome: Outcome, rank: int, short: ShortBatch, evidence: list[str]
) -> Verdict:
    return finding(
        state,
        outcome,
        "collective-mismatch",
        [rank],
        f"The last batch of the DataLoader{at(short.loader)} has {short.rows} rows instead of "
        f"{short.usual}, and the pipeline's stages expect the shapes of the first batch.",
        evidence=evidence,
        fixes=[
            f"Pass `drop_last=True` to the DataLoader{at(short.loader)}, or pad its last batch."
        ],
        where=short.loader,
    )
