"""What goes wrong under DDP when the ranks' models, or their use of them, differ."""

import re
from collections import Counter, defaultdict
from itertools import zip_longest

import msgspec

from nbdist.common.grouping import group_by_value
from nbdist.common.wording import at, name_ranks, ranks_that, sentence, some_names
from nbdist.diagnose.live.failures.case import Case, Explanation
from nbdist.diagnose.live.findings import finding
from nbdist.diagnose.live.hangs import whereabouts
from nbdist.diagnose.live.waits import left_unmatched
from nbdist.diagnose.shared.minority import minority
from nbdist.protocol.evidence import GradientsMissing, MarkedTwice, TensorFacts, WrappedModel
from nbdist.protocol.files import BufferOverwritten
from nbdist.protocol.verdict import Outcome, Verdict
from nbdist.state import RankState, RunState

_FIND_UNUSED = {
    "torch": "pass `find_unused_parameters={}` to DistributedDataParallel",
    "trainer": "set `ddp_find_unused_parameters={}` in the training arguments",
    "accelerate": "give Accelerator "
    "`kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters={})]`",
}
_KEEP_BUFFERS = {
    framework: advice.replace("find_unused_parameters={}", "broadcast_buffers=False")
    for framework, advice in _FIND_UNUSED.items()
}
_SYMPTOMS = ("collective-mismatch", "replicas-diverged", "model-mismatch-across-ranks")

Models = dict[int, WrappedModel]  # by rank


def behind(state: RunState, verdict: Verdict) -> Verdict:
    """Replace a verdict on a symptom with one on the models or gradients that caused it."""
    if verdict.cause == "dtype-mismatch":
        found = different_models(state, verdict.outcome)
        if found and set(verdict.ranks) <= set(found.ranks):
            return found
        return verdict
    wrapping = verdict.stage == "distribute" and verdict.cause in ("native-crash", "user-error")
    if verdict.cause in _SYMPTOMS or wrapping or verdict.cause == "insufficient-evidence":
        return (
            different_models(state, verdict.outcome)
            or _skipped_parameters(state, verdict)
            or verdict
        )
    return verdict


def _missing(rank: RankState) -> GradientsMissing | None:
    return next((note for note in rank.noted(GradientsMissing)[-1:] if note.names), None)


def unused_parameters(case: Case) -> Explanation | None:
    note = _missing(case.rank)
    if note is None or not case.reads_as("unused-parameters"):
        return None
    return _unused(case.state, note)


def _unused(state: RunState, note: GradientsMissing) -> Explanation:
    notes = {rank.rank: found.names for rank in state.ranks if (found := _missing(rank))}
    evidence = [
        f"{name_ranks(ranks)}: no gradient for {some_names(names, most=12)}"
        for names, ranks in list(group_by_value(notes).items())[:4]
    ]
    evidence.append(
        f"DDP has waited for them since the backward{at(note.where)} in step {note.step}"
    )
    allow = _FIND_UNUSED[note.framework].format(True)
    if note.frozen:
        fixes = [f"They were frozen after DDP was built: freeze them before that, or {allow}."]
    elif note.step == 1 and len(notes) == len(state.ranks) and len(set(notes.values())) == 1:
        fixes = [
            f"If the loss never needs {some_names(note.names, most=2)}, freeze them with "
            "`requires_grad_(False)` before the model is wrapped.",
            f"Otherwise {allow}.",
        ]
    else:
        fixes = [f"Their use varies between ranks or steps, so {allow}."]
    what_happened = (
        f"computed a loss that leaves out {some_names(note.names, most=3)}, so DDP cannot finish."
    )
    return Explanation("unused-parameters", what_happened, evidence, fixes)


def _skipped_parameters(state: RunState, symptom: Verdict) -> Verdict | None:
    """One rank never reduces a bucket, so its peers wait, or pair with its next call."""
    notes = {rank.rank: note for rank in state.ranks if (note := _missing(rank))}
    if not notes:
        return None
    first = next(iter(notes))
    found = _unused(state, notes[first])
    verdict = finding(
        state,
        symptom.outcome,
        found.cause,
        list(notes),
        f"{name_ranks(notes)} {found.what_happened}",
        evidence=[*found.evidence, f"As a result: {symptom.summary}"],
        fixes=found.fixes,
        where=state.ranks[first].where or notes[first].where,
    )
    return msgspec.structs.replace(verdict, also=symptom.also)


def marked_twice(case: Case) -> Explanation | None:
    note = case.note(MarkedTwice)
    if note is None:
        return None
    if note.parameter:
        name = f"`{note.parameter}`"
    else:
        name = "a parameter"
    evidence, fixes = [], []
    if note.reentrant:
        evidence.append("The second came from the inner backward of reentrant checkpointing")
        if note.framework == "trainer":
            fixes.append('Set `gradient_checkpointing_kwargs={"use_reentrant": False}`.')
        else:
            fixes.append(
                "Pass `use_reentrant=False` to checkpoint, or in gradient_checkpointing_kwargs."
            )
    if note.find_unused:
        evidence.append("find_unused_parameters is on, and marks what forward seems not to use")
        off = _FIND_UNUSED[note.framework].format(False)
        fixes.append(f"Use {name} only inside the wrapped forward, or {off}.")
    fixes = fixes or ["Add the losses up and call backward once for each forward."]
    what_happened = f"gave DDP two gradients for {name} in one step."
    return Explanation("marked-ready-twice", what_happened, evidence, fixes)


def buffer_overwritten(case: Case) -> Explanation | None:
    note = case.note(BufferOverwritten)
    if note is None:
        return None
    fixes = [
        f"{sentence(_KEEP_BUFFERS[note.framework])}. Each rank then keeps its own buffers.",
        "Or join the inputs, and call the model once for each backward.",
    ]
    return Explanation(
        "buffer-modified-in-place",
        f"needed the buffer `{note.name}` in backward, after DDP's broadcast had overwritten it.",
        ["DDP broadcasts buffers before each forward, and a second one ran before this backward"],
        fixes,
    )


def gave_up_waiting(case: Case) -> Explanation | None:
    """A call with a timeout of its own, such as monitored_barrier, fails on the punctual ranks."""
    if not case.reads_as("collective-timeout"):
        return None
    named = re.search(r"Ranks? ([\d, ]+) failed to pass monitoredBarrier", case.text)
    waits = [wait for wait in left_unmatched(case.state) if case.rank.rank in wait.ranks]
    late = []
    if named:
        late = [int(n) for n in re.findall(r"\d+", named[1])]
    late = [rank for rank in late if rank < len(case.state.ranks)]
    late = late or [rank for wait in waits for rank in wait.missing]
    if not late:
        return None
    what_happened = f"kept rank {case.rank.rank} waiting{at(case.where)} until the call timed out."
    return Explanation(
        "collective-timeout", what_happened, whereabouts(case.state, late), ranks=late
    )


def different_models(state: RunState, outcome: Outcome, *, symptom: bool = True) -> Verdict | None:
    """FSDP1 may be given models that differ on purpose, so there it takes a symptom as well."""
    models = _first_difference(state)
    if models is None:
        return None
    digests = {rank: model.digest for rank, model in models.items()}
    sides = list(group_by_value(digests).values())
    culprits = minority(digests, tie_break=lambda rank: (*_plainness(models[rank]), -rank)) or []
    usual = sorted(models.keys() - set(culprits))
    if all(len(side) == 1 for side in sides) and len(sides) > 2:
        culprits = sorted(models)
    odd = models[next(rank for rank in culprits if rank not in usual)]
    name = _first_differing(odd, models[usual[0]])
    if name is None or (odd.wrapper == "FSDP" and not symptom):
        return None
    evidence = [
        f"{ranks_that(side, 'has', 'have')} {_holding(models[side[0]], name)}" for side in sides[:6]
    ]
    if odd.branch is not None:
        evidence.append(
            f"Rank {culprits[0]} made parameters under an `if` on the rank, at {odd.branch}"
        )
    return finding(
        state,
        outcome,
        "model-mismatch-across-ranks",
        culprits,
        f"{name_ranks(culprits)} gave {odd.wrapper} a different model, starting at `{name}`.",
        evidence=evidence,
        fixes=[
            f"Build, resize and freeze `{name}` in the same way on every rank: outside any `if` on "
            "the rank, with sizes from the whole dataset, and never in the order of a set."
        ],
        where=odd.where,
        stage="distribute",
    )


def _plainness(model: WrappedModel) -> tuple[bool, int]:
    """On a tie, the culprit took a branch or froze something. Else DDP goes by the first rank."""
    return model.branch is None, -sum(t.parameter and not t.requires_grad for t in model.tensors)


def _first_difference(state: RunState) -> Models | None:
    """The nth model that a group's members wrapped must be the same on all of them."""
    together: dict[object, Models] = defaultdict(dict)
    for rank in state.ranks:
        counts: Counter[tuple[int, ...]] = Counter()
        for note in rank.noted(WrappedModel):
            counts[note.members] += 1
            together[note.members, counts[note.members]][rank.rank] = note
    for models in together.values():
        if len({model.digest for model in models.values()}) > 1:
            return models
    return None


def _first_differing(one: WrappedModel, other: WrappedModel) -> str | None:
    """Models that only call their tensors by other names pair up well."""
    names, theirs = ([tensor.name for tensor in model.tensors] for model in (one, other))
    reordered = sorted(names) == sorted(theirs)
    if _forms(one) == _forms(other) and not reordered:
        return None
    for ours, its in zip_longest(one.tensors, other.tensors):
        if ours is None or its is None or (ours.name, _form(ours)) != (its.name, _form(its)):
            if ours is None or (its and its.name not in names):
                return str(its.name)
            return str(ours.name)
    return None


def _forms(model: WrappedModel) -> list[str]:
    return list(map(_form, model.tensors))


def _form(tensor: TensorFacts) -> str:
    if not tensor.parameter:
        role = "buffer"
    elif tensor.requires_grad:
        role = "trainable"
    else:
        role = "frozen"
    return f"{list(tensor.shape)} {tensor.dtype}, {role}"


def _holding(model: WrappedModel, name: str) -> str:
    total = f"{len(model.tensors)} tensors"
    for index, tensor in enumerate(model.tensors, 1):
        if tensor.name == name:
            return f"`{name}` as {_form(tensor)} (number {index} of {total})"
    return f"no `{name}` among {total}"
