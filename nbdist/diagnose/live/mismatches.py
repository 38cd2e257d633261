"""Collectives that pair up although their arguments differ."""

from collections.abc import Callable, Hashable, Sequence
from itertools import pairwise, takewhile
from math import prod

from nbdist.common.grouping import group_by_value
from nbdist.common.wording import ranks_that
from nbdist.diagnose.live.decisions import TRAINING, guards_on, route_of
from nbdist.diagnose.live.findings import describe_call, finding
from nbdist.diagnose.live.parting_advice import JOIN, NOT_SEEN, SHARDING, in_users_terms
from nbdist.diagnose.live.pipelines import resized_message_verdict
from nbdist.protocol.records import Collective
from nbdist.protocol.verdict import Confidence, Outcome, Verdict
from nbdist.state import RankState, RunState
from nbdist.state.matcher import Pairing

Side = tuple[Sequence[int], Collective]  # some ranks, and the call that they make

_SAME_CALLS = (
    "Make every rank call the same collectives in the same order. If one rank decides to "
    "skip or stop, share the decision with a broadcast or an all_reduce first."
)
_SAME_TRAINING = (
    "Every forward, backward and save of a wrapped model needs all ranks. Look for a rank that "
    "has fewer batches, or that skips, stops, evaluates or saves alone."
)
_SAME_MODEL = (
    "Build, freeze and wrap the model in the same way on every rank, and use the same parts of it."
)


def _layout(call: Collective) -> Hashable:
    """A flat tensor pairs well with any shape of its size, and so does an extra axis of 1."""
    squeezed = tuple(tuple(n for n in shape if n != 1) for shape in call.shapes)
    if any(len(shape) > 1 for shape in squeezed):
        return squeezed
    return None


# In order of gravity. None means that a call does not say.
_ASPECTS: dict[str, Callable[[Collective], Hashable]] = {
    "op": lambda call: None if call.is_message else call.op,
    "root": lambda call: None if call.is_message else call.peer,
    "size": lambda call: sum(map(prod, call.shapes)) if call.shapes else None,
    "dtype": lambda call: call.dtype or None,
    "reduce": lambda call: call.reduce or None,
    "layout": _layout,
}
_WORDS = {
    "root": ("roots", "Pass the same `src` or `dst` on every rank."),
    "size": (
        "shapes",
        "Give the tensor one shape on every rank: exchange the sizes first and pad to the largest, "
        "or use `all_gather_object`.",
    ),
    "dtype": ("dtypes", "Cast the tensor to one dtype on every rank before the call."),
    "reduce": ("reduce operations", "Pass the same `op` on every rank."),
    "layout": ("shapes", "Give the tensor one shape on every rank."),
}


def difference(pairing: Pairing) -> str | None:
    """The gravest way in which the calls differ."""
    for name, aspect in _ASPECTS.items():
        if len({aspect(call) for call in pairing.values()} - {None}) > 1:
            return name
    return None


def cannot_complete(state: RunState, pairing: Pairing) -> bool:
    """With different dtypes NCCL may hang or give wrong numbers, so only the GPU can tell."""
    aspect = difference(pairing)
    if aspect == "dtype":
        return any(state.ranks[rank].unfinished for rank in pairing)
    return aspect in ("op", "root", "size")


def first_mismatch(state: RunState) -> Pairing | None:
    return next((pairing for pairing in state.matcher.disagreements if difference(pairing)), None)


def mismatch_verdict(state: RunState, pairing: Pairing, outcome: Outcome) -> Verdict:
    if resized := resized_message_verdict(state, pairing, outcome):
        return resized
    return in_users_terms(state, _differing_calls(state, pairing, outcome), pairing)


def _differing_calls(state: RunState, pairing: Pairing, outcome: Outcome) -> Verdict:
    aspect = difference(pairing) or "op"
    # A user's all_reduce against DDP's own differs in size, but is really another collective.
    strayed = aspect == "op" or len({(c.origin, c.subject) for c in pairing.values()}) > 1
    wrappers = {call.origin for call in pairing.values()} <= {*TRAINING}
    side_of = _kind if strayed else _ASPECTS[aspect]
    sides = group_by_value({r: side_of(c) for r, c in pairing.items()})
    culprits = odd_ones(state, [(ranks, pairing[ranks[0]]) for ranks in sides.values()])
    call = pairing[culprits[0]]
    calls = group_by_value({r: _in_full(state, c) for r, c in pairing.items()})
    evidence = [f"{ranks_that(ranks, 'calls', 'call')} {text}" for text, ranks in calls.items()]
    if outcome == "suspect":
        evidence.append("The call returned without an error, so its result is wrong.")
    confidence: Confidence = "proven"
    if strayed:
        other = next(r for r, c in pairing.items() if _kind(c) != _kind(call))
        peers = next(ranks for ranks in sides.values() if other in ranks)
        own = next(ranks for ranks in sides.values() if culprits[0] in ranks)
        summary = (
            f"{ranks_that(own, 'calls', 'call')} {describe_call(state, call)} while "
            f"{ranks_that(peers, 'calls', 'call')} {describe_call(state, pairing[other])}."
        )
        fixes = sequence_fixes(state, call, pairing[other])
    else:
        words, fix = _WORDS[aspect]
        if wrappers:  # the tensor is not the user's to pad or cast
            fix = _SAME_MODEL
            if len({c.route for c in pairing.values()}) == 1:
                confidence = "likely"
                evidence.append(NOT_SEEN)
        summary = f"The ranks call {describe_call(state, call)} with different {words}."
        fixes = [fix]
    return finding(
        state,
        outcome,
        "collective-mismatch",
        culprits,
        summary,
        evidence=evidence,
        fixes=fixes,
        confidence=confidence,
        where=call.where,
        stage=call.position or None,
    )


def _kind(call: Collective) -> Hashable:
    return call.op, call.origin, call.subject


def sequence_fixes(state: RunState, *calls: Collective) -> list[str]:
    """Advice for ranks that did not all make these calls, for a reason that is not known."""
    origins = {call.origin for call in calls}
    if not origins.isdisjoint(SHARDING):
        return [_SAME_TRAINING]
    if not origins.isdisjoint(TRAINING):
        return [_SAME_TRAINING, JOIN]
    if guarded := next((call for call in calls if call.guarded and call.where), None):
        needed = f"every member of the group must reach this {guarded.op}"
        return [f"{_out_of_its_if(state, guarded)}: {needed}."]
    return [_SAME_CALLS]


def _out_of_its_if(state: RunState, call: Collective) -> str:
    """The `if` may be around the call of a helper, and not around the collective's own line."""
    for depth, guard in guards_on(state, call):
        if guard.kind in ("if", "else") and guard.basis == "rank":
            line = route_of(state, call)[depth].where
            return f"Move the call at {line} out of its `if` on the rank at {guard.where}"
    return f"Move the call at {call.where}, or its caller, out of its `if` on the rank"


def _in_full(state: RunState, call: Collective) -> str:
    details = [", ".join(str(list(shape)) for shape in call.shapes), call.dtype, call.reduce]
    if call.peer is not None and not call.is_message:
        details.append(f"root {call.peer}")
    described = " ".join(filter(None, details))
    if not described:
        return describe_call(state, call)
    return f"{describe_call(state, call)}: {described}"


def odd_ones(state: RunState, sides: Sequence[Side]) -> list[int]:
    """The minority; on a tie, whoever left the common sequence; else everyone."""
    scores = [(len(ranks), *_normality(state.ranks[ranks[0]], call)) for ranks, call in sides]
    odd = [side for side, score in zip(sides, scores, strict=True) if score < max(scores)]
    return sorted(rank for ranks, _ in odd or sides for rank in ranks)


def _normality(rank: RankState, call: Collective) -> tuple[int, ...]:
    """The signs that a call is the one that was due, the surest first."""
    earlier = [c for c in takewhile(lambda c: c != call, rank.collectives) if c.group == call.group]
    same_line = [c for c in earlier if c.where == call.where]
    repeats = any(c.arguments == call.arguments for c in same_line)
    follows = any(
        (a.where, b.where) == (earlier[-1].where, call.where) for a, b in pairwise(earlier)
    )
    trains = bool(same_line) and call.origin in TRAINING
    return repeats, bool(same_line), not call.guarded, follows, trains
