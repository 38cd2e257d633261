"""What a search's trials show, in sentences."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import isclose

from nbdist.bisection.parameter import Range
from nbdist.bisection.remedies import remedies
from nbdist.bisection.strategy import (
    HEADROOM,
    Trial,
    bracket,
    next_value,
    where_it_broke,
    with_headroom,
)
from nbdist.common.units import size

_BATCH_WORDS = {"batch", "batchsize", "bs", "bsz", "b", "mbs", "microbatch"}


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
    fits, fails = bracket(trials)
    by_value = {(trial.value, trial.outcome): trial for trial in trials}
    name = subject.range.name
    if fits is None:
        failure = by_value[subject.range.low, "oom"]
        answer = f"Nothing fits: even {name}={fails} {_ran_out(failure)}."
        return [answer, *remedies(failure)]
    if fails is None:
        answer = f"Everything fits: {name}={fits}, the top of the range, ran on every rank"
        answer += f"{_peak(by_value[fits, 'ok'])}."
    else:
        answer = f"{name}={fits} fits on every rank{_peak(by_value[fits, 'ok'])}, and "
        answer += f"{fails} {_ran_out(by_value[fails, 'oom'])}."
    if _makes_no_difference(trials):
        return [answer, _no_difference(subject, trials)]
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


def _makes_no_difference(trials: Sequence[Trial]) -> bool:
    if len({trial.value for trial in trials}) < 2 or any(t.outcome != "ok" for t in trials):
        return False
    peaks = [max(peak or 0 for peak in trial.peak_bytes) for trial in trials]
    return min(peaks) > 0 and isclose(min(peaks), max(peaks), rel_tol=0.001)


def _no_difference(subject: SearchTarget, trials: Sequence[Trial]) -> str:
    values = [trial.value for trial in trials]
    return (
        f"{subject.range.name} makes no difference to memory: the peak was the same at "
        f"{min(values)} as at {max(values)}. Check that the code reads it, or search higher."
    )


def _advice(subject: SearchTarget, trials: Sequence[Trial]) -> Iterator[str]:
    name, roomy = subject.range.name, with_headroom(subject.range.low, trials)
    if not any(peak for trial in trials for peak in trial.peak_bytes):
        return
    if roomy is None:
        yield f"It is a tight fit: no value was seen to leave {HEADROOM:.0%} of the memory free."
        return
    yield f"Recommended: {name}={roomy}, which leaves at least {HEADROOM:.0%} of the memory free."
    words = name.removeprefix("env:").lower().replace("-", "_").replace(".", "_").split("_")
    wanted = subject.current or subject.range.high
    if _BATCH_WORDS.intersection(words) and wanted > roomy and roomy < subject.range.high:
        micro = next(value for value in range(roomy, 0, -1) if wanted % value == 0)
        goal = "To keep the" if subject.current else "For the"
        yield (
            f"{goal} effective batch of {name}={wanted}, use {name}={micro} and multiply "
            f"the gradient accumulation steps by {wanted // micro}."
        )


def _doubts(subject: SearchTarget, trials: Sequence[Trial]) -> Iterator[str]:
    fits, fails = bracket(trials)
    fitting = [trial for trial in trials if trial.outcome == "ok"]
    if above := [trial.value for trial in fitting if fails and trial.value >= fails]:
        yield f"{max(above)} fitted as well, so memory depends on more than this value."
    steps = min(trial.steps for trial in fitting if trial.value == fits)
    if steps < subject.steps:
        yield (
            f"At {fits} the script ended after {steps} of {subject.steps} optimizer steps, so it "
            "may have run out of data before it reached its peak."
        )
    yield "This holds for the batches tried: longer sequences or evaluation may need more."
