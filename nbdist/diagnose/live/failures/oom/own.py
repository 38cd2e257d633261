"""Verdicts on memory that the rank itself holds."""

from dataclasses import replace

from nbdist.common.units import size
from nbdist.diagnose.causes import CAUSES
from nbdist.diagnose.live.failures.case import Case, Explanation
from nbdist.diagnose.live.failures.oom.advice import advise, batch_size_of, offer_a_search
from nbdist.diagnose.live.failures.oom.figures import Figures
from nbdist.diagnose.live.failures.oom.savings import OomFacts
from nbdist.diagnose.shared.memory import describe_growth
from nbdist.diagnose.shared.oom import fragmentation_fixes, in_optimizer_step
from nbdist.protocol.memory import Breakdown, OutOfMemory

_RUNNING = ("generate", "first_forward", "first_backward", "optimizer_step")


def facts_of(
    case: Case, figures: Figures, capacity: int | None, note: OutOfMemory | None = None
) -> OomFacts | None:
    """None unless the rank has said what it held. `note` is for an error in a cell."""
    note = note or case.note(OutOfMemory)
    if note is None or capacity is None:
        return None
    batch = batch_size_of(case)
    return OomFacts(
        note,
        figures.wanted or 0,
        capacity,
        building=case.stage == "model_load" or case.passes("/torch/nn/modules/"),
        computing=any(stage in _RUNNING for stage in (case.stage, *case.rank.completed)),
        in_optimizer=_in_optimizer(case),
        steps=case.rank.step,
        ranks=len(case.state.ranks),
        trainer=case.framework == "trainer",
        on_gpu=figures.refuser != "counter",
        batch_size=batch.value if batch else None,
    )


def own_tensors(
    case: Case, figures: Figures, capacity: int | None, held: str | None
) -> Explanation:
    """`held` says how full the memory was, in words that follow `with`."""
    facts = facts_of(case, figures, capacity)
    what_happened = f"ran out of memory{_asking(figures, held)}"
    if facts is None:
        return Explanation("device-oom", f"{what_happened}.")
    evidence, fixes = _holdings(facts.note.held), advise(facts, offer_a_search(case))
    if facts.note.growth is not None:
        evidence.append(describe_growth(facts.note.growth))
    if facts.wanted > facts.capacity:
        evidence.append(
            "That one tensor is larger than all of the memory: check the shapes at this line"
        )
    return Explanation("device-oom", f"{what_happened}.{_upshot(facts)}", evidence, fixes)


def fragmentation(case: Case, figures: Figures, capacity: int, held: str) -> Explanation:
    """It is the cause only if the tensors would have fitted without it."""
    facts, note = facts_of(case, figures, capacity), case.note(OutOfMemory)
    unused = figures.unused or 0
    expandable = note is not None and note.allocator is not None and note.allocator.expandable
    in_optimizer = _in_optimizer(case)
    fixes = fragmentation_fixes(unused, expandable=expandable, in_optimizer=in_optimizer)
    tensors = own_tensors(case, figures, capacity, held)
    if unused < (figures.wanted or 0) or (facts and facts.fixed > capacity):
        return replace(tensors, fixes=[*(tensors.fixes or CAUSES[tensors.cause].fixes), *fixes[:1]])
    if in_optimizer:
        fixes += tensors.fixes
    what_happened = (
        f"ran out of memory through fragmentation, asking for {size(figures.wanted or 0)} in one "
        f"piece while {size(unused)} was unused in smaller ones."
    )
    return Explanation("device-oom", what_happened, [f"It had {held}"], fixes, kind="fragmentation")


def _in_optimizer(case: Case) -> bool:
    return in_optimizer_step(f"{frame.file}:{frame.function}" for frame in case.frames)


def _asking(figures: Figures, held: str | None) -> str:
    if figures.wanted is None:
        asked = ""
    else:
        asked = f", asking for {size(figures.wanted)} more"
    if held:
        return f"{asked} with {held}"
    return asked


def _upshot(facts: OomFacts) -> str:
    if facts.leak:
        return " Memory had been growing step after step."
    if facts.weights > facts.capacity:
        if facts.building:
            return f" The weights alone need {size(facts.weights)} or more."
        return f" The weights alone need {size(facts.weights)}."
    if facts.fixed > facts.capacity:
        if facts.state:
            what = "The weights, gradients and optimizer state"
        else:
            what = "The weights and their gradients"
        return f" {what} alone need {size(facts.fixed)}."
    if facts.in_optimizer:
        return " That was in the optimizer step, whose memory does not depend on the batch."
    return ""


def _holdings(held: Breakdown) -> list[str]:
    if not held.total:
        return []
    parts = sorted(held.parts.items(), key=lambda item: -item[1])
    notable = [f"{part} {size(count)}" for part, count in parts if count >= held.total / 100]
    lines = [f"Held then: {', '.join(notable)}"]
    for tensor in held.largest[:1]:
        several = ""
        if tensor.count > 1:
            several = f"{tensor.count} × "
        origin = ""
        if tensor.made_at:
            origin = f", made at {tensor.made_at}"
        lines.append(
            f"The largest: {several}{tensor.dtype} {list(tensor.shape)}, "
            f"{size(tensor.size * tensor.count)} of {tensor.part}{origin}"
        )
    return lines
