"""Which of the changes that would save memory to advise."""

from nbdist.common.units import size
from nbdist.diagnose.live.failures.case import Case
from nbdist.diagnose.live.failures.oom import savings
from nbdist.diagnose.live.failures.oom.savings import OomFacts, Saving
from nbdist.diagnose.shared.memory import growth_fix
from nbdist.protocol.trials import TRIAL_STEPS, BatchSize

WORTHWHILE = 0.05  # of the capacity
MOST_FIXES = 4
LONGEST_TRIAL = 20  # optimizer steps


def advise(facts: OomFacts, search: str = "") -> list[str]:
    """The least drastic first. `search` is a sentence to follow the advice of a smaller batch."""
    if facts.leak and facts.note.growth:
        return [f"{growth_fix(facts.note.growth)}: that saves {size(facts.leak)} so far."]
    least = WORTHWHILE * facts.capacity
    fixes = []
    if facts.fixed <= facts.capacity:
        enough = min(least, facts.wanted or least)
        batch = [pair for pair in savings.from_a_smaller_batch(facts) if pair[0] >= enough]
        fixes += [f"{_told(pair)}. {search}".rstrip() for pair in batch]
        fixes += [_weighed(p, facts) for p in savings.from_the_step(facts) if p[0] >= enough]
    drastic = [*savings.from_the_model(facts), *savings.from_other_tensors(facts)]
    largest = sorted(drastic, reverse=True)[: MOST_FIXES - len(fixes)]
    fixes += [_weighed(pair, facts) for pair in drastic if pair in largest and pair[0] >= least]
    if facts.fixed > facts.capacity:
        partial = facts.building and facts.note.build.weights < facts.weights
        need = f"than {size(facts.fixed)}"
        if partial:
            need = "memory; `%dist_estimate --help` shows how to work out how much"
        return [*fixes, f"Give each rank more {need}. No batch size would fit."]
    return fixes or [f"Free {size(facts.wanted)} or more; `%dist_memory` shows what is held."]


def batch_size_of(case: Case) -> BatchSize | None:
    return next(reversed(case.rank.noted(BatchSize)), None)


def offer_a_search(case: Case) -> str:
    """A sentence, or nothing. The trials must get as far as the step that ran out."""
    batch, steps = batch_size_of(case), case.rank.step + 1
    if batch is None or batch.value == 1 or steps > LONGEST_TRIAL:
        return ""
    command = f"%dist_bisect {batch.name}=1..{batch.value}"
    if steps > TRIAL_STEPS:
        command += f" --steps {steps}"
    return f"`{command}` finds the largest that fits."


def _told(saving: Saving) -> str:
    saved, text = saving
    return text.replace("{}", size(saved))


def _weighed(saving: Saving, facts: OomFacts) -> str:
    if saving[0] < facts.shortfall:
        return f"{_told(saving)}, too little by itself."
    return f"{_told(saving)}."
