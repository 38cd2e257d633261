"""Made-up runs, folded from the events that ranks would send."""

from msgspec.structs import replace

from nbdist.protocol import events as ev
from nbdist.protocol.run_events import Judged
from nbdist.protocol.setup import Settings
from nbdist.protocol.source import SourceFiles
from nbdist.protocol.steps import StepRecord, Steps
from nbdist.protocol.verdict import Verdict
from nbdist.state import RankState, RunState

BATCH = 8  # samples of all ranks together


def record(step, rank, ranks, **changes):
    """The ranks' fingerprints add up to the same, however many they are."""
    samples = range(step * BATCH + rank, (step + 1) * BATCH, ranks)
    fields = {
        "backwards": 1,
        "loss": 1 + 1 / step,
        "grad_norm": 0.5,
        "lr": 0.1,
        "sample_count": len(samples),
        "input_size": 16 * len(samples),
        "input_fingerprint": sum(samples),
    }
    return StepRecord(step, **fields | changes)


def run(steps=10, ranks=2, *, change=None, after=0, told=True, end="finished", **setup):
    """`change(step, rank)` gives a record's other fields. It resumes `after` a step."""
    command, files = setup.pop("typed", "train.py"), setup.pop("sources", {})
    state = RunState("train.py", command, "cpu", [RankState(rank) for rank in range(ranks)])
    for section, values in setup.items():
        state.apply(Settings(section, values), 0, rank=0)
    state.apply(SourceFiles(files), 0, rank=0)
    for rank in range(ranks):
        records = tuple(
            replace(
                record(step, rank, ranks, **(change and change(step, rank)) or {}),
                step=step - after,
            )
            for step in range(after + 1, steps + 1)
        )
        if records:
            state.apply(Steps(records, resumed_at=after * told), 0, rank=rank)
        state.apply(ev.Paused("step", None) if end == "paused" else ev.Finished(), 0, rank=rank)
    if end == "failed":
        verdict = Verdict(outcome="failed", cause="user-error", summary="It raised.", ranks=[0])
        state.apply(Judged([], verdict), 0)
    return state


def since(first, ranks=None, **fields):
    return lambda step, rank: fields if step >= first and rank in (ranks or [rank]) else {}


def table(differences):
    return [(difference.what, difference.a, difference.b) for difference in differences]
