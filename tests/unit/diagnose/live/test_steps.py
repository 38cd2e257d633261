"""Rules on the records of steps, for times and lengths that no test could run for real."""

import math
import random

import pytest

from nbdist.api.timeline import timeline_of
from nbdist.common.spikes import RecentLosses
from nbdist.diagnose.live import Judge
from nbdist.protocol import events as ev
from nbdist.protocol.records import Gpu, RankMemory
from nbdist.protocol.steps import Learning, Schedule, Spike, StepRecord, Steps, StepTimes
from nbdist.state import steps
from nbdist.views.plot_image import plot_html
from nbdist.views.timeline.curves import MOST_POINTS, CurvePlotter
from nbdist.views.timeline.summary import summary_text
from tests.unit.diagnose.live.fed import run_of, tell, told


def timed(work, ranks=4, count=60):
    """`work(rank, step)` gives what differs from a usual step. All wait for the slowest."""
    state = run_of(ranks)
    for step in range(1, count + 1):
        usual = {"data": 0.002, "forward": 0.03, "descheduled": 0.0, "size": 4096}
        own = [usual | work(rank, step) for rank in range(ranks)]
        busy = [parts["data"] + parts["forward"] + 0.065 for parts in own]
        for rank, parts in enumerate(own):
            phases = (parts["data"], parts["forward"], 0.06, 0.005)
            times = StepTimes(max(busy), *phases, max(busy) - busy[rank], parts["descheduled"])
            record = StepRecord(step, 1, 1.0, 1.0, 0.1, None, parts["size"], times)
            tell(state, rank, Steps((record,)))
    return state


def remarks(state):
    judge = Judge()
    assert judge.review(state)[1] is None
    return judge.remarks


@pytest.mark.parametrize(
    ("slower", "said"),
    [
        ({"data": 0.1}, "98 ms more on data loading"),
        ({"forward": 0.1}, "70 ms more in the forward"),
        ({"forward": 0.1, "size": 16384}, "inputs 4.0 times as large"),
        ({"forward": 0.1, "size": 16384, "descheduled": 0.05}, "inputs 4.0 times as large"),
    ],
)
def test_a_straggler_is_named_with_its_phase_and_cost(slower, said):
    (found,) = remarks(timed(lambda rank, _: slower if rank == 2 else {}))
    assert (found.outcome, found.cause, found.ranks) == ("ok", "straggler", [2])
    assert said in found.summary
    assert "would take about 97 ms" in told(found)


def test_a_throttled_gpu_is_told_from_a_power_cap_that_all_are_at():
    state = timed(lambda rank, _: {"forward": 0.05} if rank == 1 else {})
    assert remarks(state) == []
    gpus = []
    for rank in range(4):
        tell(state, rank, ev.RankStatus(None, 60, RankMemory(gpu=f"GPU-{rank}"), (), False))
        reasons = ("SW Power Cap", "HW Thermal Slowdown")[: 1 + (rank == 1)]
        gpus.append(Gpu(rank, f"GPU-{rank}", utilisation=100, throttled=reasons))
    state.nodes[0].throttled = {gpu.uuid: gpu.throttled for gpu in gpus}
    (found,) = remarks(state)
    assert found.ranks == [1]
    assert "the reason: HW Thermal Slowdown\n" in told(found)


NO_STRAGGLERS = {
    "rank 0 logs now and then": (lambda r, s: {"data": 0.5} if r == 0 and s % 5 == 0 else {}, None),
    "rank 0 has to share its core": (
        lambda r, _: {"forward": 0.13, "descheduled": 0.1} if r == 0 else {},
        None,
    ),
    "noise": (lambda r, s: {"forward": 0.03 + random.Random(r * 999 + s).expovariate(25)}, None),
    "all are starved": (lambda *_: {"data": 0.3}, "Every rank spends 76% of a step"),
    "the longest sequence moves": (
        lambda r, s: {"forward": 0.2, "size": 9000} if r == s % 4 else {},
        "whichever has the longest sequences",
    ),
}


@pytest.mark.parametrize("name", NO_STRAGGLERS)
def test_what_is_no_straggler(name):
    work, observation = NO_STRAGGLERS[name]
    state = timed(work)
    assert remarks(state) == []
    observations = summary_text(state).splitlines()[5:]
    assert [observation in line for line in observations] == [True] * bool(observation)


@pytest.mark.parametrize(("length", "advice"), [(20, "Multiply the"), (2, "all the run's")])
def test_a_prepared_schedule_may_be_too_short_by_more_than_the_ranks(length, advice):
    state = run_of(2)
    records = [StepRecord(step, 1, 1.0, 1.0, 0.1 * (step <= length)) for step in range(1, 41)]
    learning = Learning(40, schedule=Schedule("LambdaLR", None, 80, 40, prepared=True))
    for rank in range(2):
        tell(state, rank, Steps(tuple(records), learning=learning))
    assert advice in Judge().review(state)[1].fixes[0]


def test_a_long_run_is_thinned_and_keeps_its_spikes_and_extremes(monkeypatch):
    monkeypatch.setattr(steps, "KEPT_BY_ALL_RANKS", 1000)
    state, plotter = run_of(2), CurvePlotter()
    special = {777: 50.0, 3001: -4.0, 9000: math.nan}
    for first in range(1, 20_000, 1000):
        for rank in range(2):
            records = (
                StepRecord(
                    step,
                    1,
                    special.get(step, 1 + step % 7 / 10),
                    90.0 if step == 5555 else 1.0,
                    spike=Spike(1.0, (3, 4)) if (step, rank) in ((777, 1), (778, 0)) else None,
                )
                for step in range(first, first + 1000)
            )
            tell(state, rank, Steps(tuple(records)))
        loss, _ = plotter.plots(state)
    timeline = timeline_of(state.steps)
    kept = [row["step"] for row in timeline.rows if row["rank"] == 0]
    assert len(kept) <= 501
    assert {*special, 5555, *range(19_900, 20_001)} <= set(kept)
    assert timeline.spikes == [{"step": 777, "rank": 1, "loss": 50.0, "samples": [3, 4]}]
    assert len(loss.x) <= MOST_POINTS
    assert max(y for y in loss.lines[0].y if y) == 50
    assert [mark.text for mark in loss.marks] == ["spike, rank 1"]
    assert "<img" in plot_html(loss)


def test_many_ranks_are_drawn_as_a_band():
    loss = CurvePlotter().plots(timed(lambda *_: {}, ranks=9, count=5))[0]
    assert [(line.name, line.fills) for line in loss.lines] == [
        ("highest rank", False),
        ("lowest", True),
        ("median", False),
    ]


@pytest.mark.parametrize("usual", [lambda s: 2.0, lambda s: 8 * 0.99**s + 1, lambda s: -3.0])
def test_a_spike_stands_out_from_noise_and_a_new_level_is_one_spike(usual):
    recent, noise = RecentLosses(), random.Random(0)
    losses = [usual(step) + noise.gauss(0, 0.1) for step in range(1000)]
    losses[400] += 3
    losses[700:] = [loss + 5 for loss in losses[700:]]
    assert [step for step, loss in enumerate(losses) if recent.add(loss)] == [400, 700]


def test_rounding_noise_is_no_spike():
    recent, losses = RecentLosses(), [1.0, *[1e-14] * 60, 3e-12, 1e-14, 0.01]
    assert [loss for loss in losses if recent.add(loss)] == [0.01]
