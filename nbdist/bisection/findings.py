"""What a search's trials show, in sentences."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import ceil, isclose

from nbdist.bisection.effect import has_no_effect, same_memory
from nbdist.bisection.headroom import HEADROOM, with_headroom
from nbdist.bisection.parameter import Range
from nbdist.bisection.strategy import next_value
from nbdist.bisection.trial import Trial, bracket, fitting, where_it_broke
from nbdist.common.units import size
from nbdist.diagnose.live.failures.oom.advice import advise
from nbdist.launching.settings import names_a_batch

MOST_ACCUMULATION = 64  # steps


@dataclass(frozen=True)
class SearchTarget:
    """What is searched."""

    range: Range
    title: str
    steps: int
    current: int | None = None  # the value in the user's own launch
    appended: str | None = None  # the option that was added to the command, if it had none
    notes: tuple[str, ...] = ()  # to be shown before the first trial
    opens: bool = True  # whether a failing trial can be opened in the stepper


def findings(subject: SearchTarget, trials: Sequence[Trial]) -> list[str]:
    """The first is the answer."""
    if trials and trials[-1].outcome not in ("ok", "oom"):
        return list(_broken_off(subject, trials))
    if next_value(subject.range.low, subject.range.high, trials) is not None:
        return [_so_far(subject, trials) or "No trial has ended yet."]
    if has_no_effect(subject.range.low, subject.range.high, trials):
        return list(_no_effect(subject, trials))
    fits, fails = bracket(trials)
    by_value = {(trial.value, trial.outcome): trial for trial in trials}
    name = subject.range.name
    if fits is None:
        failure = by_value[subject.range.low, "oom"]
        answer = f"Nothing fits: even {name}={fails} {_ran_out(failure)}."
        return [answer, *_remedies(subject, failure, trials)]
    if fails is None:
        answer = f"Everything fits: {name}={fits}, the top of the range, ran on every rank"
        answer += f"{_peak(by_value[fits, 'ok'])}."
    else:
        answer = f"{name}={fits} fits on every rank{_peak(by_value[fits, 'ok'])}, and "
        answer += f"{fails} {_ran_out(by_value[fails, 'oom'])}."
    return [answer, *_advice(subject, trials), *_doubts(subject, trials)]


def _broken_off(subject: SearchTarget, trials: Sequence[Trial]) -> Iterator[str]:
    last = trials[-1]
    yield (
        f"The search stopped: the trial of {subject.range.name}={last.value} {last.outcome}, and "
        "not because its own tensors ran out of memory."
    )
    if so_far := _so_far(subject, trials):
        yield so_far
    elif subject.appended and last.stage == "startup":
        yield (
            f"The command has no {subject.range.name}, so `{subject.appended}` was appended; "
            "check that the script has that option."
        )


def _so_far(subject: SearchTarget, trials: Sequence[Trial]) -> str | None:
    fits, fails = bracket(trials)
    known = []
    if fits:
        known.append(f"{fits} fits")
    if fails:
        known.append(f"{fails} runs out of memory")
    if not known:
        return None
    return f"So far, {subject.range.name}={' and '.join(known)}."


def _ran_out(trial: Trial) -> str:
    return f"runs out of memory{where_it_broke(trial)}"


def _peak(trial: Trial) -> str:
    known = [(rank.peak, rank.limit, rank) for rank in trial.usage if rank.peak and rank.limit]
    if not known:
        return ""
    peak, limit, usage = max(known, key=lambda reading: reading[0] / reading[1])
    if usage.all_of_the_gpu:
        return f" (peak {size(peak)} of the {size(limit)} that a GPU has left for tensors)"
    return f" (peak {size(peak)} of {size(limit)})"


def _between(trials: Sequence[Trial]) -> str:
    values = [trial.value for trial in trials]
    return f"at {min(values)} as at {max(values)}"


def _no_effect(subject: SearchTarget, trials: Sequence[Trial]) -> Iterator[str]:
    name, last = subject.range.name, trials[-1]
    ending = _peak(last)
    if last.outcome == "oom":
        ending = f", and ran out{where_it_broke(last)}"
    yield f"{name} had no effect: the ranks asked for the same memory {_between(trials)}{ending}."
    if subject.appended:
        yield f"`{subject.appended}` was appended to the command; check that the script reads it."
    else:
        yield f"Check that the code uses {name}, and that nothing overrides it."


def _remedies(subject: SearchTarget, failure: Trial, trials: Sequence[Trial]) -> Iterator[str]:
    name, low, facts = subject.range.name, subject.range.low, failure.oom
    if len({trial.value for trial in trials}) > 1 and same_memory(trials):
        yield f"It got as far {_between(trials)}, so it had yet to use {name}, or ignores it."
    if facts is None:
        yield "`%dist_estimate --help` shows how to work out what it needs."
        return
    if names_a_batch(name):
        facts = replace(facts, batch_size=low)
    if facts.shortfall > 0:
        need = size(facts.capacity + facts.shortfall)
        yield f"It needs at least {need}, against the {size(facts.capacity)} that it has."
    yield from advise(facts)


def _advice(subject: SearchTarget, trials: Sequence[Trial]) -> Iterator[str]:
    name, roomy = subject.range.name, with_headroom(subject.range.low, trials)
    if not any(peak for trial in trials for peak in trial.peak_bytes):
        return
    if roomy is None:
        yield f"It is a tight fit: no value was seen to leave {HEADROOM:.0%} of the memory free."
        return
    yield f"Recommended: {name}={roomy}, which leaves at least {HEADROOM:.0%} of the memory free."
    batch = subject.current or 0
    if names_a_batch(name) and roomy < min(batch, subject.range.high):
        yield _accumulation(name, batch, roomy)


def _accumulation(name: str, batch: int, roomy: int) -> str:
    """An exact divisor is not worth twice the steps."""
    fewest = ceil(batch / roomy)
    if fewest > MOST_ACCUMULATION:
        return (
            f"Gradient accumulation is a slow way back to {name}={batch}: settle for a smaller "
            "effective batch, use more ranks, or save memory first."
        )
    exact = [steps for steps in range(fewest, 2 * fewest) if batch % steps == 0]
    if exact and exact[0] <= MOST_ACCUMULATION:
        steps, goal = exact[0], "keep"
    else:
        steps, goal = fewest, "come close to"
    return (
        f"To {goal} the effective batch of {name}={batch}, use {name}={round(batch / steps)} and "
        f"multiply the gradient accumulation steps by {steps}."
    )


def _peak_hardly_moves(fitted: Sequence[Trial]) -> bool:
    first, last = (max(peak or 0 for peak in t.peak_bytes) for t in (fitted[0], fitted[-1]))
    doubled = fitted[-1].value >= 2 * fitted[0].value
    return doubled and first > 0 and isclose(first, last, rel_tol=0.05)


def _doubts(subject: SearchTarget, trials: Sequence[Trial]) -> Iterator[str]:
    fits, fails = bracket(trials)
    fitted = [trial for trial in trials if trial.outcome == "ok"]
    if fails is None and _peak_hardly_moves(fitting(trials)):
        yield (
            f"The peak was about the same {_between(fitted)}, so something other than "
            f"{subject.range.name} sets it in this range."
        )
    if above := [trial.value for trial in fitted if fails and trial.value >= fails]:
        yield f"{max(above)} fitted as well, so memory depends on more than this value."
    steps = min(trial.steps for trial in fitted if trial.value == fits)
    if steps < subject.steps:
        yield (
            f"At {fits} the script ended after {steps} of {subject.steps} optimizer steps, so it "
            "may have run out of data before it reached its peak."
        )
    yield "This holds for the batches tried: longer sequences or evaluation may need more."
