"""A real node reads the stand-in for the driver through the real pynvml."""

import os

from nbdist.protocol import events as ev
from nbdist.protocol.records import KERNEL, Gpu, GpuProcess, RankMemory
from nbdist.protocol.run_events import NodeEnded
from nbdist.views.gauges import gauges
from nbdist.views.html import sections
from nbdist.views.text import status_text
from tests.standins.nvml import GIB, NO_PERMISSION, NOT_SUPPORTED, FakeGpu
from tests.support import launch, write_script
from tests.unit.views.runs import MIB, complete, gpu, hold, sample, send, started


def gpu_panel(cluster, ready):
    """The gauges by name, once `ready` holds for them."""

    def by_name(state):
        return {gauge.name: gauge for gauge in gauges(state).shown}

    assert cluster.wait_for(lambda s: "GPU 3" in by_name(s) and ready(by_name(s)), timeout=120)
    with cluster.lock:
        return by_name(cluster.state)


def test_the_panel_follows_four_gpus_as_one_of_them_is_lost(nvml, tmp_path):
    busy = FakeGpu(processes={os.getpid(): 33 * GIB}, utilisation=97)
    limited = FakeGpu(
        used=2 * GIB, errors={"utilisation": NOT_SUPPORTED, "processes": NO_PERMISSION}
    )
    nvml.stage(FakeGpu(), busy, limited, FakeGpu(used=GIB))

    with launch(write_script(tmp_path, "pass"), nproc=1) as cluster:
        panel = gpu_panel(cluster, lambda panel: panel["rank 0"].used)
        assert (panel["GPU 1"].reading, panel["GPU 1"].utilisation) == ("33.0 GiB of 48.0 GiB", 97)
        (foreign,) = panel["GPU 1"].shares
        assert (foreign.holder, foreign.bytes) == ("other", 33 * GIB)
        assert foreign.label.startswith(f"pid {os.getpid()} (")

        assert (panel["GPU 2"].used, panel["GPU 2"].utilisation) == (2 * GIB, None)
        assert [problem.partition(": ")[0] for problem in panel["GPU 2"].problems] == [
            "utilisation unavailable",
            "processes unavailable",
        ]
        assert [share.holder for share in panel["GPU 2"].shares] == ["unknown"]
        assert panel["GPU 3"].used == GIB

        ours = FakeGpu(processes={cluster.state.ranks[0].pid: GIB})
        nvml.stage(ours, busy, limited, FakeGpu(lost=True))
        panel = gpu_panel(cluster, lambda panel: panel["GPU 0"].shares and not panel["GPU 3"].used)
        assert panel["GPU 0"].detail == "rank 0 · NVIDIA RTX A6000"
        assert [(share.holder, share.bytes) for share in panel["GPU 0"].shares] == [
            ("context", GIB)
        ]
        assert panel["GPU 3"].reading == "unavailable"
        assert panel["GPU 1"].used == 33 * GIB

        (reason,) = panel["GPU 3"].problems
        assert "lost" in reason
        with cluster.lock:
            for drawn in (status_text(cluster.state), sections(cluster.state)["gauges"]):
                assert reason in drawn
                assert "97% busy" in drawn


def training(*others):
    state = started(1, "cuda")
    sample(state, GIB, [Gpu(0, "GPU-0", "A40", 48 * GIB, 0, 48 * GIB, 0, ())])
    hold(state, 0, 5 * GIB)
    sample(state, GIB, [gpu(0, 5 * GIB, *others)])
    return state


def shares(state, index=0):
    return {share.label: share.bytes for share in gauges(state).shown[index].shares}


OURS = {"tensors": 5 * GIB, "cache": GIB, "context": 400 * MIB}


def test_a_reading_from_before_the_stop_says_so_and_keeps_its_parts():
    state = training()
    state.stopped = True
    state.ranks[0].enter("stopped", 0)
    assert "before the run was stopped" in gauges(state).title
    assert shares(state) == OURS

    empty = Gpu(0, "GPU-0", "A40", 48 * GIB, 0, 48 * GIB, 0, ())
    state.apply(ev.Cleared(ev.Sampled(GIB, GIB, {}, (empty,))), 1)
    assert "after the ranks were ended" in gauges(state).title
    assert (gauges(state).shown[0].used, shares(state)) == (0, {})


def test_a_dead_ranks_tensors_are_not_called_context():
    state = training()
    send(state, ev.Exited(-9))
    assert shares(state) == OURS


def test_a_lost_nodes_reading_is_called_old():
    state = training()
    state.lost_nodes[0] = NodeEnded("unreachable", "it is silent")
    assert "old reading" in gauges(state).shown[0].problems[0]


def test_the_notebooks_kernel_has_its_name_on_the_bar():
    assert shares(training(GpuProcess(7, GIB, KERNEL))) == {**OURS, KERNEL: GIB}


def test_a_rank_that_got_no_gpu_is_not_shown_on_gpu_0():
    state = started(2, "cuda")
    hold(state, 0, GIB)
    send(state, ev.RankStatus(None, 0, RankMemory(None, "GPU-0", 0, 0, 0)), to=[1])
    sample(state, GIB, [gpu(0, GIB)])
    assert gauges(state).shown[0].detail == "rank 0 · A40"


def test_a_rank_under_the_hosts_pid_is_recognised_and_stays_so_while_it_grows():
    def listed(used):
        process = GpuProcess(77, used, "a process that has this pid in the container")
        return [Gpu(0, "GPU-0", "A40", 48 * GIB, used, 48 * GIB - used, 0, (process,))]

    state = started(1, "cuda")
    sample(state, GIB, [Gpu(0, "GPU-0", processes=())])
    hold(state, 0, 5 * GIB)
    sample(state, GIB, listed(sum(OURS.values())))
    assert (shares(state), state.host_pids) == (OURS, {77})
    sample(state, GIB, listed(30 * GIB))  # the rank has yet to say so
    assert shares(state).keys() == OURS.keys()


def test_a_slow_ranks_weights_are_plotted_before_the_mark_of_their_stage():
    state = started(2, "cuda")
    for rank in (0, 1):
        state.now += 1
        hold(state, rank, 5 * GIB)
        complete(state, "model_load", to=[rank])
        complete(state, "lora_wrap", to=[rank])
    load, lora = state.memory_history.marks
    before = [point.used for point in state.memory_history.points if point.time <= load.time]
    assert before[-1] == {0: 5 * GIB, 1: 5 * GIB}
    assert (load.stage, lora.stage, load.time <= lora.time) == ("model_load", "lora_wrap", True)
