"""The record of a run's steps, as plain rows."""

from dataclasses import dataclass, field
from typing import Any

from nbdist.protocol.steps import StepRecord
from nbdist.state.steps import StepHistory


@dataclass(frozen=True)
class Timeline:
    rows: list[dict[str, Any]] = field(repr=False)  # by step, then by rank
    spikes: list[dict[str, Any]]


def timeline_of(history: StepHistory) -> Timeline:
    records = {(r.step, rank): r for rank, own in history.ranks.items() for r in own.records}
    records |= {(record.step, rank): record for rank, record in history.spikes}
    rows = [_row(rank, records[step, rank], history.resumed_at) for step, rank in sorted(records)]
    return Timeline(rows, [_spike(rank, record) for rank, record in history.first_spikes()])


def _row(rank: int, record: StepRecord, resumed_at: int) -> dict[str, Any]:
    times = record.times
    return {
        "step": record.step,
        "rank": rank,
        "loss": record.loss,
        "grad_norm": record.grad_norm,
        "lr": record.lr,
        "seconds": times and times.total,
        "data_seconds": times and times.data,
        "forward_seconds": times and times.forward,
        "backward_seconds": times and times.backward,
        "optimizer_seconds": times and times.optimizer,
        "wait_seconds": times and times.waiting,
        "peak_bytes": record.peak_bytes,
        "trainer_step": record.step + resumed_at,
    }


def _spike(rank: int, record: StepRecord) -> dict[str, Any]:
    samples = None
    if record.spike is not None and record.spike.samples is not None:
        samples = list(record.spike.samples)
    return {"step": record.step, "rank": rank, "loss": record.loss, "samples": samples}
