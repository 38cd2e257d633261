"""What every live rule needs to write a verdict."""

from collections.abc import Sequence

from nbdist.common.wording import at, clip, sentence
from nbdist.diagnose.causes import CAUSES
from nbdist.protocol.records import MEETINGS, Collective, Frame, Group
from nbdist.protocol.verdict import Confidence, Location, Outcome, Verdict
from nbdist.state import RunState
from nbdist.state.rank import SomeNote


def finding(
    state: RunState,
    outcome: Outcome,
    cause: str,
    ranks: Sequence[int],
    summary: str,
    *,
    evidence: Sequence[str] = (),
    fixes: Sequence[str] = (),
    confidence: Confidence = "proven",
    where: Frame | None = None,
    stage: str | None = None,
) -> Verdict:
    """The stage and the line default to the first culprit's, and the fixes to the catalogue's."""
    if ranks:
        first = state.ranks[ranks[0]]
        where = where or first.where
        stage = stage or first.position
    return Verdict(
        outcome=outcome,
        cause=cause,
        confidence=confidence,
        ranks=list(ranks),
        stage=stage or None,
        location=location_of(where),
        summary=sentence(summary),
        evidence=[sentence(line) if line.startswith("rank") else line for line in evidence],
        fixes=list(fixes or CAUSES[cause].fixes),
        stages=state.common_stages,
    )


def location_of(where: Frame | None) -> Location | None:
    return Location(where.file, where.line) if where else None


def quoted(where: Frame) -> str:
    """Write ``train.py:31 (`if rank == 0:`)``."""
    return f"{where} (`{clip(where.code.partition('  #')[0], 70)}`)"


def first_notes(state: RunState, kind: type[SomeNote]) -> dict[int, SomeNote]:
    """By rank, of those that have one."""
    return {rank.rank: note for rank in state.ranks for note in rank.noted(kind)[:1]}


def describe_call(state: RunState, call: Collective) -> str:
    """Write `all_reduce #7 (from DDP) in group 1 at train.py:31`."""
    group = state.groups.get(call.group)
    if call.is_message:
        if call.peer is None:
            peer = "any rank"
        else:
            peer = f"rank {call.peer}"
        direction = "to" if call.op == "send" else "from"
        text = f"{call.op} {direction} {peer}"
    elif call.op in MEETINGS or not call.seq:
        text = call.op
    else:
        text = f"{call.op} #{call.seq}"
    if call.origin:
        text += f" (from {call.origin})"
    if group is not None and (group.dimension or group.name not in ("0", "init")):
        text += f" in {name_group(group)}"
    route = state.routes.get(call.route, ())
    if len(route) > 1 and not call.origin:  # a helper's line is the same for all of its callers
        return f"{text}{at(call.where)} (called from {route[-2].where})"
    return text + at(call.where)


def name_group(group: Group) -> str:
    kind = f"{group.dimension} group".lstrip()
    return f"the {kind} of ranks {list(group.ranks[:16])}"
