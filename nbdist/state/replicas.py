"""Lines up what replicas report after the same update, and keeps the first difference."""

from dataclasses import dataclass, field
from typing import NamedTuple

from nbdist.protocol.records import Group
from nbdist.protocol.steps import Change, ReplicaReading, StepRecord

MOST_WAITING = 2**16  # readings; a rank that has stopped stepping never completes its updates


class Replica(NamedTuple):
    """One rank after one update."""

    record: StepRecord
    reading: ReplicaReading
    changes: tuple[Change, ...]  # the latest of each kind, so far

    @property
    def value(self) -> float | None:
        """Shards differ by design, but they are still trained at one rate."""
        if self.reading.weights is None:
            return self.record.lr
        return self.reading.weights


@dataclass
class ReplicaMatcher:
    differences: dict[str, dict[int, Replica]] = field(default_factory=dict)  # by group
    weights_equal_at: dict[str, int] = field(default_factory=dict)  # the latest step, by group
    rates_equal_at: dict[str, int] = field(default_factory=dict)
    last_changes: dict[int, tuple[Change, ...]] = field(default_factory=dict)  # by rank
    waiting: dict[tuple[str, int], dict[int, Replica]] = field(default_factory=dict)

    def enter(self, rank: int, record: StepRecord, group: Group | None) -> None:
        reading = record.replica
        if reading is None or group is None or group.key in self.differences:
            return
        changes = self.last_changes.get(rank, ())
        if reading.changes:
            latest = {change.kind: change for change in (*changes, *reading.changes)}
            changes = self.last_changes[rank] = tuple(latest.values())
        replicas = self.waiting.setdefault((group.key, reading.update), {})
        replicas[rank] = Replica(record, reading, changes)
        if len(replicas) == len(group.ranks):
            self._compare(group.key, self.waiting.pop((group.key, reading.update)))
        elif len(self.waiting) * len(group.ranks) > MOST_WAITING:
            del self.waiting[next(iter(self.waiting))]

    def _compare(self, group: str, replicas: dict[int, Replica]) -> None:
        kinds = {(r.reading.layout, r.reading.weights is None) for r in replicas.values()}
        values = {replica.value for replica in replicas.values()}
        if len(kinds) > 1 or None in values:
            return
        first = replicas[min(replicas)]
        if len(values) > 1:
            self.differences[group] = dict(sorted(replicas.items()))
        elif first.reading.weights is None:
            self.rates_equal_at[group] = first.record.step
        else:
            self.weights_equal_at[group] = first.record.step
