"""The latest steps that every rank has timed."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from nbdist.protocol.steps import StepRecord, StepTimes
from nbdist.state.steps import StepHistory

PHASES = ("data", "forward", "backward", "optimizer", "other")

WARM_UP = 3  # steps, which connect, allocate and compile
MOST_STEPS = 200
FEWEST_STEPS = 24
MOST_RECORDS = 8192  # of all ranks together


def busy(times: StepTimes) -> float:
    return times.total - times.waiting


def seconds_in(part: str, times: StepTimes) -> float:
    """A part is one of `PHASES`, "waiting", "busy" or "total"."""
    if part == "busy":
        return busy(times)
    if part == "other":
        timed = (times.data or 0.0) + times.forward + times.backward + times.optimizer
        return max(0.0, busy(times) - timed)
    return getattr(times, part) or 0.0


@dataclass(frozen=True)
class StepWindow:
    steps: list[int]
    records: dict[int, list[StepRecord]]  # by rank, one for each of `steps`
    times: dict[int, list[StepTimes]]

    def usual(self, part: str, ranks: Iterable[int]) -> float:
        return statistics.median(seconds_in(part, t) for rank in ranks for t in self.times[rank])

    def mean(self, part: str, ranks: Iterable[int]) -> float:
        return statistics.fmean(seconds_in(part, t) for rank in ranks for t in self.times[rank])

    def input_size(self, ranks: Iterable[int]) -> float:
        return statistics.fmean(r.input_size or 0 for rank in ranks for r in self.records[rank])


def latest_steps(history: StepHistory) -> StepWindow:
    ranks = {rank: own.records for rank, own in sorted(history.ranks.items()) if own.records}
    count = min(MOST_STEPS, max(FEWEST_STEPS, MOST_RECORDS // max(1, len(ranks))))
    last = min((records[-1].step for records in ranks.values()), default=0)
    timed = {rank: _timed(records, last, count) for rank, records in ranks.items()}
    first = next(iter(timed.values()), {})
    steps = sorted(step for step in first if all(step in own for own in timed.values()))
    records = {rank: [own[step] for step in steps] for rank, own in timed.items()}
    times = {rank: [r.times for r in own if r.times] for rank, own in records.items()}
    return StepWindow(steps, records, times)


def _timed(records: list[StepRecord], last: int, count: int) -> dict[int, StepRecord]:
    found = {}
    for record in reversed(records):
        if record.step <= max(WARM_UP, last - count):
            break
        if record.step <= last and record.times is not None and record.times.total > 0:
            found[record.step] = record
    return found
