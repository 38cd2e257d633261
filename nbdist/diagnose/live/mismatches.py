"""Collectives that pair up although their arguments differ."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import pairwise, takewhile
from math import prod

from nbdist.common.grouping import group_by_value
from nbdist.common.wording import ranks_that
from nbdist.diagnose.live.findings import describe_call, finding
from nbdist.diagnose.live.zero import all_rank_fix, different_modules, first_departure
from nbdist.protocol.records import Collective
from nbdist.protocol.verdict import Outcome, Verdict
from nbdist.protocol.zero import ZERO
from nbdist.state import RankState, RunState
from nbdist.state.matcher import Pairing

Side = tuple[Sequence[int], Collective]  # some ranks, and the call that they make

_TRAINING = ("DDP", "backward", "FSDP", ZERO)  # the origins of the calls that every step makes
_SAME_STEPS = (
    "Give every rank the same number of steps: use a DistributedSampler or "
    "`drop_last=True`, and skip a batch on all ranks or on none."
)


def _layout(call: Collective) -> Hashable:
    """A flat tensor pairs well with any shape of its size, and so does an extra axis of 1."""
    squeezed = tuple(tuple(n for n in shape if n != 1) for shape in call.shapes)
    if any(len(shape) > 1 for shape in squeezed):
        return squeezed
    return None


# In order of gravity. None means that a call does not say.
_ASPECTS: dict[str, Callable[[Collective], Hashable]] = {
    "op": lambda call: None if call.op in ("send", "recv") else call.op,
    "root": lambda call: None if call.op in ("send", "recv") else call.peer,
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
    pairing = first_departure(state, pairing)
    aspect = difference(pairing) or "op"  # if ZeRO's calls differ only in what they are for
    # A user's all_reduce against DDP's own differs in size, but is really another collective.
    strayed = aspect == "op" or len({call.origin for call in pairing.values()}) > 1
    if strayed:
        sides: Mapping[Hashable, list[int]] = group_by_value(
            {r: _kind(c) for r, c in pairing.items()}
        )
    else:
        sides = group_by_value({r: _ASPECTS[aspect](c) for r, c in pairing.items()})
    culprits = odd_ones(state, [(ranks, pairing[ranks[0]]) for ranks in sides.values()])
    call = pairing[culprits[0]]
    evidence = [
        f"{ranks_that(ranks, 'calls', 'call')} {text}"
        for text, ranks in group_by_value(
            {r: _in_full(state, c) for r, c in pairing.items()}
        ).items()
    ]
    if outcome == "suspect":
        evidence.append("The call returned without an error, so its result is wrong.")
    if branch := different_modules(state, pairing):
        culprits, summary, fixes = branch
        call = pairing[culprits[0]]
    elif strayed:
        other = next(r for r, c in pairing.items() if _kind(c) != _kind(call))
        peers = next(ranks for ranks in sides.values() if other in ranks)
        own = next(ranks for ranks in sides.values() if culprits[0] in ranks)
        summary = (
            f"{ranks_that(own, 'calls', 'call')} {describe_call(state, call)} while "
            f"{ranks_that(peers, 'calls', 'call')} {describe_call(state, pairing[other])}."
        )
        fixes = sequence_fixes(call, pairing[other])
    else:
        words, fix = _WORDS[aspect]
        summary, fixes = (
            f"The ranks call {describe_call(state, call)} with different {words}.",
            [fix],
        )
    return finding(
        state,
        outcome,
        "collective-mismatch",
        culprits,
        summary,
        evidence=evidence,
        fixes=fixes,
        where=call.where,
        stage=call.position or None,
    )


def _kind(call: Collective) -> Hashable:
    return call.op, call.origin, call.subject


def sequence_fixes(*calls: Collective) -> list[str]:
    """Advice for ranks that did not all make these calls."""
    if fix := all_rank_fix(*calls):
        if any(call.guarded for call in calls):
            return [fix]
        return [fix, f"Some ranks may only have got there early. {_SAME_STEPS}"]
    if guarded := next((call for call in calls if call.guarded and call.where), None):
        if guarded.origin in ("DDP", "backward"):
            return [
                f"Only some ranks run the wrapped model at {guarded.where}, and DDP communicates "
                "there. Run it on every rank, or call `model.module` under `torch.no_grad()`."
            ]
        return [
            f"Move the call at {guarded.where} out of its `if` on the rank: every member of the "
            f"group must reach this {guarded.op}."
        ]
    if any(call.origin in _TRAINING for call in calls):
        return [
            _SAME_STEPS,
            "If the ranks' inputs must be uneven under DDP, loop inside `with model.join():`.",
        ]
    return [
        "Make every rank call the same collectives in the same order. If one rank decides to "
        "skip or stop, share the decision with a broadcast or an all_reduce first."
    ]


def _in_full(state: RunState, call: Collective) -> str:
    details = [", ".join(str(list(shape)) for shape in call.shapes), call.dtype, call.reduce]
    if call.peer is not None and call.op not in ("send", "recv"):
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
    trains = bool(same_line) and call.origin in _TRAINING
    return repeats, bool(same_line), not call.guarded, follows, trains
