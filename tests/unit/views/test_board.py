"""The grid, the gauges, the plot and the output, before anything draws them."""

import msgspec

from nbdist.protocol import events as ev
from nbdist.protocol.records import GpuProcess
from nbdist.views.gauges import gauges, memory_table
from nbdist.views.grid import MAX_ROWS, grid
from nbdist.views.outputs import excerpts
from nbdist.views.plot import MAX_POINTS, Plotter
from tests.unit.views import runs
from tests.unit.views.runs import GIB, MIB, complete, fail, hold, sample, send, started


def shares(gauge):
    return {share.label: share.bytes for share in gauge.shares}


def test_columns_follow_the_script_and_drop_the_stages_that_it_skipped():
    state = started()
    for stage in ("model_load", "model_load", "data", "init_process_group"):
        complete(state, stage)
    assert grid(state).stages[:4] == ["model_load", "data", "init_process_group", "lora_wrap"]
    assert grid(state).rows[0].cells[0].time == "1.0 s ×2"
    complete(state, "first_forward")
    assert grid(state).stages[3:] == ["first_forward", "first_backward", "optimizer_step"]


def test_ranks_fold_only_beyond_eight_and_show_the_slowest_time():
    assert len(grid(started(8)).rows) == 8
    state = started(9, per_node=9)
    complete(state, "model_load", 1.0, to=range(8))
    complete(state, "model_load", 7.0, to=[8])
    (row,) = grid(state).rows
    assert (row.label, row.cells[0].time) == ("ranks 0-8", "7.0 s")


def test_the_first_failure_keeps_its_row_among_many():
    state = started(64)
    for rank in reversed(range(64)):
        fail(state, rank, kind=f"Error{rank}")
    rows = grid(state).rows
    assert len(rows) == MAX_ROWS + 1
    assert "Error63" in [row.activity for row in rows]


def test_a_gpu_is_split_among_its_holders():
    shown = gauges(runs.occupied_gpu()).shown[2]
    assert list(shares(shown).items())[1:] == [
        ("cache", GIB),
        ("context", 400 * MIB),
        ("pid 8812 (python serve.py --port 80)", 33 * GIB),
    ]
    assert sum(shares(shown).values()) == shown.used


def test_ranks_are_matched_to_gpus_by_uuid_and_not_by_index():
    state = started(1, "cuda")
    hold(state, 0, 2 * GIB)
    idle, used = runs.Gpu(0, "GPU-9", used=0), runs.Gpu(1, "GPU-0", used=4 * GIB)
    sample(state, GIB, [idle, used])
    assert [shares(gauge).get("tensors") for gauge in gauges(state).shown] == [None, 2 * GIB]


def test_in_a_container_our_own_rank_is_not_called_another_process():
    state = started(1, "cuda")
    hold(state, 0, 2 * GIB)
    hosts_pid = (GpuProcess(4242, 4 * GIB),)
    sample(state, GIB, [runs.Gpu(0, "GPU-0", used=4 * GIB, processes=hosts_pid)])
    (gauge,) = gauges(state).shown
    assert [share.holder for share in gauge.shares] == ["tensors", "cache", "unknown"]
    assert sum(shares(gauge).values()) == 4 * GIB


def test_of_many_gpus_the_culprits_and_the_lost_are_shown():
    state = started(16, "cuda")
    for rank in range(16):
        hold(state, rank, GIB)
    readings = [runs.gpu(index, (20 - index) * GIB) for index in range(16)]
    readings[14] = msgspec.structs.replace(readings[14], used=None, unavailable={"used": "lost"})
    for node in (0, 1):
        state.apply(ev.Sampled(GIB, GIB, {}, tuple(readings[8 * node :][:8])), 1.0, node=node)
    fail(state, 15)
    found = gauges(state)
    assert [gauge.name for gauge in found.shown[-2:]] == ["node1 GPU 14", "node1 GPU 15"]
    assert found.shown[-2].reading == "unavailable"
    assert found.notes[0].startswith("8 more GPUs")


def test_without_nvml_a_cuda_run_shows_the_host_and_the_reason():
    state = started(2, "cuda")
    state.apply(ev.Sampled(GIB, GIB, {0: MIB}, no_gpus="driver not loaded"), 1.0)
    found = gauges(state)
    assert found.title == "Host memory: GPU readings are unavailable (driver not loaded)"
    assert [gauge.reading for gauge in found.shown] == ["1.0 MiB", "unavailable"]


def test_a_limit_is_drawn_and_named_as_one_on_tensor_bytes():
    state = started()
    hold(state, 0, 100 * MIB, limit=600 * MIB)
    hold(state, 1, 100 * MIB)
    sample(state, GIB)
    plot = Plotter().plot(state)
    assert (plot.title, plot.unit) == ("Tensor memory over time", "MiB")
    assert [(limit.at, limit.text) for limit in plot.limits] == [
        (600, "limit on tensor bytes: 600 MiB")
    ]
    assert plot.top > 600
    assert [row[-1] for row in memory_table(state)] == [
        "limit on tensor bytes",
        "600 MiB",
        "none",
    ]


def test_host_memory_is_never_plotted_as_tensors():
    state, plotter = started(), Plotter()
    sample(state, GIB)
    assert plotter.plot(state).title == "Host memory over time"
    hold(state, 1, 100 * MIB, limit=600 * MIB)
    sample(state, GIB)
    assert [(line.name, line.y) for line in plotter.plot(state).lines] == [("rank 1", [100, 100])]


def test_a_quick_stages_memory_is_plotted_by_its_mark():
    state = started(1, "cuda")
    hold(state, 0, 0)
    sample(state, GIB)
    state.now += 0.01
    hold(state, 0, 300 * MIB)
    complete(state, "model_load")
    plot = Plotter().plot(state)
    assert plot.x[plot.lines[0].y.index(300)] <= plot.marks[0].at


def test_a_long_pause_neither_redraws_the_plot_nor_squeezes_the_stages():
    state, plotter = started(), Plotter()
    for amount in (100, 200, 400):
        sample(state, amount * MIB)
    complete(state, "model_load")
    before = plotter.plot(state)
    for _ in range(600):
        sample(state, 400 * MIB)
    assert plotter.plot(state) == before
    sample(state, 500 * MIB)
    after = plotter.plot(state)
    assert after.marks[0].at > 0.2
    assert after.lines[0].y[-3:] == [400, 500, 500]
    assert after == Plotter().plot(state)


def test_a_day_of_samples_keeps_its_peak_in_a_small_plot():
    state, plotter = started(), Plotter()
    for tick in range(5000):
        sample(state, 900 * MIB if tick == 1234 else (100 + tick % 7) * MIB, after=17)
        if tick % 500 == 0:
            plotter.plot(state)
    plot = plotter.plot(state)
    assert len(plot.x) <= MAX_POINTS + 2
    assert plot.x == sorted(plot.x)
    assert max(plot.lines[0].y) == 900


def test_many_ranks_are_plotted_as_their_spread():
    state = started(100, per_node=100)
    sample(state, {rank: (rank + 1) * MIB for rank in range(100)})
    lines = {line.name: line.y[0] for line in Plotter().plot(state).lines}
    assert lines == {"highest rank": 100, "median": 51, "lowest": 1}


def test_a_flood_of_output_is_cut_and_points_to_the_log():
    state = started()
    send(state, ev.Output("".join(f"line {n}\n" for n in range(200_000))), to=[1])
    (tail,) = excerpts(state, 3)
    assert tail.lines == ["line 199997", "line 199998", "line 199999"]
    assert tail.title == "rank 1 (the end of 200,000 lines, all in /logs/rank1.log)"
    assert excerpts(state, 3, containing="LINE 198500")[0].lines == ["line 198500"]
    assert excerpts(state, 3, only=0) == []
