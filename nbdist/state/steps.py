"""The records of a run's steps, in bounded memory."""

import heapq
import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from nbdist.protocol.records import Frame, Group
from nbdist.protocol.steps import FinalWeights, Learning, StepRecord, Steps
from nbdist.state.replicas import ReplicaMatcher

KEPT_BY_ALL_RANKS = 100_000  # records, of about 500 bytes each
FEWEST_KEPT = 96
EXTREMES = 4  # that are kept of a stretch of older steps
KEPT_SPIKES = 200  # the highest
KEPT_MARKS = 200
KEPT_LINES = 256
NEARLY_ZERO = 1e-7  # of the highest learning rate


@dataclass
class RankSteps:
    """The first and latest records are all kept, and between them the extremes of each `width`."""

    records: list[StepRecord] = field(default_factory=list)
    width: int = 1
    count: int = 0
    lines: deque[Frame] = field(default_factory=lambda: deque(maxlen=KEPT_LINES))
    learning: Learning | None = None
    final: FinalWeights | None = None
    resumed_at: int = 0
    highest_lr: float = 0.0
    zero_lr_since: int | None = None  # a step
    norms_read: int = 0
    had_gradient: bool = False
    had_loss: bool = False

    def add(self, records: list[StepRecord], room: int) -> None:
        """What is kept does not depend on how the records were split into events."""
        self.count += len(records)
        start = 0
        while start < len(records):
            end = start + max(1, room + 1 - len(self.records))
            self.records += records[start:end]
            if len(self.records) > room:
                self._thin(room)
            start = end
        norms = [record.grad_norm for record in records if record.grad_norm is not None]
        self.norms_read += len(norms)
        self.had_gradient = self.had_gradient or any(norms)
        self.had_loss = self.had_loss or any(record.loss != 0 for record in records)
        for record in records:
            rate = record.lr
            if rate is not None and rate > self.highest_lr:
                self.highest_lr = rate
            if rate is None or rate > NEARLY_ZERO * self.highest_lr:
                self.zero_lr_since = None
            elif self.zero_lr_since is None:
                self.zero_lr_since = record.step

    def _thin(self, room: int) -> None:
        first, latest = self.records[: room // 8], self.records[-room // 4 :]
        older = _extremes(self.records[room // 8 : -room // 4], self.width)
        while len(older) > room // 2:
            self.width *= 2
            older = _extremes(older, self.width)
        self.records = first + older + latest


def _extremes(records: list[StepRecord], width: int) -> list[StepRecord]:
    """Of each `width` steps: the highest and lowest loss, the highest norm and the longest."""
    if width <= EXTREMES:
        return records
    kept, start = [], 0
    for _, members in groupby([record.step // width for record in records]):
        bunch = records[start : start + len(list(members))]
        start += len(bunch)
        if len(bunch) > EXTREMES:
            losses = [record.loss for record in bunch]
            measures = (
                losses,
                [loss and -loss for loss in losses],
                [record.grad_norm for record in bunch],
                [record.seconds for record in bunch],
            )
            bunch = [bunch[index] for index in sorted(set(map(_highest, measures)))]
        kept += bunch
    return kept


def _highest(values: list[Any]) -> int:
    """Its index. A long recording opens twice as fast for not asking each value's `height`."""
    if None in values or math.isnan(sum(values)):
        values = list(map(height, values))
    return values.index(max(values))


def height(value: float | None) -> float:
    """For sorting: NaN is above all, and what is unknown below."""
    if value is None:
        return -math.inf
    if math.isnan(value):
        return math.inf
    return value


@dataclass
class StepHistory:
    ranks: dict[int, RankSteps] = field(default_factory=dict)  # those that have stepped
    spikes: list[tuple[int, StepRecord]] = field(default_factory=list)  # with the rank
    marks: dict[tuple[int, str], None] = field(default_factory=dict)  # a step, "eval" or "save"
    replicas: ReplicaMatcher = field(default_factory=ReplicaMatcher)
    findings: dict[str, int] = field(default_factory=dict)  # the step at which a cause was found
    version: int = 0

    @property
    def resumed_at(self) -> int:
        return max((own.resumed_at for own in self.ranks.values()), default=0)

    def note_findings(self, causes: list[str], step: int) -> None:
        findings = {cause: self.findings.get(cause, step) for cause in causes}
        if findings != self.findings:
            self.findings = findings
            self.version += 1

    def add(self, rank: int, steps: Steps, world_size: int, groups: Mapping[str, Group]) -> None:
        self.version += 1
        own = self.ranks.setdefault(rank, RankSteps())
        own.lines += steps.lines
        own.learning, own.final = steps.learning or own.learning, steps.final or own.final
        own.resumed_at = steps.resumed_at
        room = max(FEWEST_KEPT, KEPT_BY_ALL_RANKS // world_size)
        records = []
        for record in steps.records:
            if record.replica is not None:
                self.replicas.enter(rank, record, groups.get(record.replica.group))
                record = replace(record, replica=None)
            if record.spike is not None:
                self._add_spike(rank, record)
                record = replace(record, spike=None)
            records.append(record)
        own.add(records, room)
        for step, what in steps.marks:
            self.marks[step, what] = None
        if len(self.marks) > KEPT_MARKS:
            self.marks = dict.fromkeys(list(self.marks)[::2])

    def _add_spike(self, rank: int, record: StepRecord) -> None:
        self.spikes.append((rank, record))
        if len(self.spikes) > 2 * KEPT_SPIKES:
            self.spikes = heapq.nlargest(KEPT_SPIKES, self.spikes, lambda s: height(s[1].loss))

    def first_spikes(self) -> list[tuple[int, StepRecord]]:
        """In order, and without those that the bad update of the step before has caused."""
        steps = {record.step for _, record in self.spikes}
        own = [(rank, record) for rank, record in self.spikes if record.step - 1 not in steps]
        return sorted(own, key=lambda spike: (spike[1].step, spike[0]))
