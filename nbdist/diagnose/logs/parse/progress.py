"""How far a run got, by its progress bars and the losses that it logged."""

import re
from typing import NamedTuple

from nbdist.diagnose.logs.parse.log import Log

_LOSS = re.compile(
    r"loss(?:es)?['\"]?\s*(?:[:=|]\s*|\s)(?:tensor\(|')?(?P<value>-?(?:\d+\.\d|nan\b|inf\b))",
    re.IGNORECASE,
)
_NORM = re.compile(r"grad[_ ]norm['\"]?(?: is not finite)?\s*[:=]\s*'?(\d|nan|inf)")
_SKIPPED_STEPS = 2  # fp16 overflows now and then by design, and skips that step
# Trainer's bar has no title. Most others have one, or are over at once.
_BAR = re.compile(
    r"(?:^|(?:[Ee]poch|[Tt]rain|[Ss]teps?\b)[^|]{0,30}?)\s*\d+%(?:\|[^|]*\|)?\s*[1-9]\d*/\d+ \["
    r"(?!00:00<00:00)"
)
_COUNTER = re.compile(
    r"\[?(?:train )?(?:epoch|step|iter(?:ation)?):? +\[? *[1-9]\d*\b(?!: +0%|/)", re.I
)
_FINISHED = (
    "train_runtime",
    "Training completed",
    "Training complete",
    "Training finished",
    "Finished training",
    "exits successfully",
    "Trainer.fit stopped",
    "worker group successfully finished",
)


class Progress(NamedTuple):
    steps: list[int]  # the indices of the lines that show a step done
    non_finite: list[int]  # of the losses that are NaN or infinite, and stay so to the end
    finished: int | None  # of the line that says that training ended well
    busy: int  # of the last line that shows any work, such as loading; -1 if there is none

    def trained_before(self, index: int) -> bool:
        return bool(self.steps) and self.steps[0] <= index


def find_progress(log: Log, code: set[int]) -> Progress:
    steps: list[int] = []
    non_finite: list[int] = []
    bad_norms: list[int] = []
    for index, line in enumerate(log.lines):
        if index in code:
            continue
        losses = [match for match in _LOSS.finditer(line.text) if not _is_best(match)]
        if losses or _COUNTER.match(line.text) or ("%" in line.text and _BAR.search(line.text)):
            steps.append(index)
        if any(match["value"][-1].isalpha() for match in losses) or _many_nans(line.text):
            non_finite.append(index)
        elif losses and not _other_rank_or_zero(log, index, non_finite, losses[0]):
            non_finite.clear()
        if norm := _NORM.search(line.text):
            steps.append(index)
            if norm[1].isalpha():
                bad_norms = [*bad_norms[:_SKIPPED_STEPS], index]
            else:
                bad_norms = []
    if len(bad_norms) > _SKIPPED_STEPS:
        non_finite = sorted({*non_finite, *bad_norms})
    finished = [index for index in log.saying(*_FINISHED) if index not in code]
    bars = [index for index, line in enumerate(log.lines) if "%|" in line.text]
    busy = max([-1, *steps, *bars])
    return Progress(sorted(set(steps)), non_finite, finished[-1] if finished else None, busy)


def _many_nans(text: str) -> bool:
    return text.count(": nan,") >= 3


def _is_best(loss: re.Match[str]) -> bool:
    """The best loss so far starts out infinite."""
    return bool(re.search(r"best|min", loss.string[max(0, loss.start() - 12) : loss.start()], re.I))


def _other_rank_or_zero(log: Log, index: int, non_finite: list[int], loss: re.Match[str]) -> bool:
    """Such a loss shows no recovery: Trainer logs a NaN as 0.0."""
    if non_finite and log.lines[non_finite[-1]].rank != log.lines[index].rank:
        return True
    return bool(re.match(r"0\.0+\b", loss.string[loss.start("value") :]))
