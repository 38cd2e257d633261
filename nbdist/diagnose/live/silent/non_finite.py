"""Where a NaN or inf first appeared, before the all-reduce spread it to other ranks."""

from collections.abc import Iterator

from msgspec.structs import replace

from nbdist.common.wording import name_ranks
from nbdist.diagnose.live.findings import finding, location_of
from nbdist.protocol.silent import NonFinite, NonFiniteOrigin
from nbdist.protocol.verdict import Verdict
from nbdist.state import RunState

TRACE = "`%dist_why --trace-nan` reruns to this step and names the module that first made it."


def non_finite_origins(state: RunState) -> dict[int, NonFinite]:
    """The ranks that had the number first, once it has done harm somewhere."""
    notes = [(rank.rank, note) for rank in state.ranks for note in rank.noted(NonFinite)]
    harm = min((note for _, note in notes if note.harm), key=lambda n: n.backward, default=None)
    if harm is None:
        return {}
    first = {rank: note for rank, note in notes if note.backward == harm.backward}
    # A rank that skips its own bad batch has by then shared the gradients with its peers.
    before = {rank: note for rank, note in notes if note.backward == harm.backward - 1}
    if before and not first.keys() & before.keys():
        return before
    # In a pipeline, the bad gradients of earlier ranks come from the loss of the last.
    what = min((note.what for note in first.values()), key=("loss", "weights", "gradient").index)
    return {rank: note for rank, note in first.items() if note.what == what}


def non_finite_verdicts(state: RunState) -> Iterator[Verdict | None]:
    yield non_finite_verdict(state)


def non_finite_checked(state: RunState) -> Iterator[str]:
    if "first_backward" in state.common_stages:
        yield "Every backward's loss, and a sample of its gradients, were checked for NaN and inf"


def non_finite_verdict(state: RunState) -> Verdict | None:
    born = non_finite_origins(state)
    if not born:
        return None
    ranks = sorted(born)
    note, everywhere = born[ranks[0]], len(born) == len(state.ranks)
    if note.step or note.backward == 1:
        when = f"step {note.step + 1}"
    else:
        when = f"backward {note.backward}"
    subject = {"loss": "the loss was", "gradient": "a gradient was", "weights": "the weights held"}
    evidence = [f"On rank {ranks[0]}, {note.harm or 'the step was skipped, but not on its peers'}"]
    if note.what == "gradient":
        evidence.append("Its loss was finite, so the backward pass produced the value")
    if not everywhere and note.what != "weights":
        evidence.append("No other rank showed one before gradients were exchanged")
    unseen = note.what == "weights" and note.backward > 1
    on_several = everywhere and len(born) > 1
    return finding(
        state,
        "suspect",
        "non-finite",
        ranks,
        f"{subject[note.what]} {note.value} on {name_ranks(ranks)}, first in {when}.",
        evidence=evidence,
        fixes=[_fix(note, on_several), TRACE],
        confidence="likely" if unseen and on_several else "proven",
        where=note.where,
        stage=note.position,
    )


def _fix(note: NonFinite, everywhere: bool) -> str:
    if note.what == "weights" and note.backward == 1:
        return "Check the checkpoint and the initialisation: the weights were bad before training."
    if note.what == "gradient":
        return (
            "Look for a sqrt, pow, norm or log at zero, also in the unused branch of torch.where, "
            "and add an epsilon; in fp16, use a GradScaler or bf16."
        )
    if note.what == "weights" or (everywhere and note.step):
        return (
            "Lower the learning rate and clip gradients; in fp16, keep the weights and the "
            "optimizer in float32, or use bf16."
        )
    return (
        "Check that step's batch for NaNs and for labels that are all -100, and the loss for a "
        "log or a division of zero. To skip such a batch, all_reduce a flag so that all ranks do."
    )


def with_origin(verdict: Verdict, rank: int, origin: NonFiniteOrigin | None) -> Verdict:
    """Add what a traced rerun found, to the verdict or to its finding about the number."""
    if verdict.cause != "non-finite" and any(f.cause == "non-finite" for f in verdict.also):
        also = [
            with_origin(f, rank, origin) if f.cause == "non-finite" else f for f in verdict.also
        ]
        return replace(verdict, also=also)
    if origin is None:
        missed = f"In a rerun, no operation that could be traced made the number on rank {rank}"
        return replace(verdict, evidence=[*verdict.evidence, missed])
    return replace(
        verdict,
        evidence=[*verdict.evidence, f"In a rerun on rank {rank}, {_story(origin)}"],
        fixes=[fix for fix in verdict.fixes if fix != TRACE],
        location=location_of(origin.where) or verdict.location,
    )


def _story(origin: NonFiniteOrigin) -> str:
    if origin.module:
        place = f"in {origin.module}"
    else:
        place = "outside any module"
    if origin.where:
        place += f", at {origin.where}"
    if origin.came_in:
        return (
            f"the first {origin.value} was already in the data or the weights given to "
            f"{origin.operation} {place}"
        )
    operation = origin.operation
    if origin.in_backward:
        operation = f"the backward of an operation ({origin.operation})"
    return f"the first {origin.value} was made by {operation} {place}"
