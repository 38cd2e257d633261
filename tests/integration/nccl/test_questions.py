"""Cells, compares and freeing, on a rank whose GPU is stuck."""

import threading

import pynvml
import pytest

import nbdist
from nbdist.operations.compare import compare_ranks
from nbdist.operations.memory import memory_report
from nbdist.views.cells import cell_bundles
from tests.integration.nccl.support import AS_IT_IS, ON_BOTH_BACKENDS, switch
from tests.integration.nccl.test_waits import ALLOCATE, ALONE

pytestmark = ON_BOTH_BACKENDS

# Rank 1's last optimizer step is queued behind an all_reduce that never ends.
UNEVEN = """
connect({})
constant = torch.full((4,), 21.0, device=device)
train(3 + rank)
"""
SUM = "t = torch.full((), rank + 1, device=device); dist.all_reduce(t); t.item()"


def test_a_cell_reads_tensors_and_says_what_they_are_behind(run):
    cluster = run(UNEVEN.format(""))
    (shown,) = cell_bundles(cluster.execute("print(constant + 1)", [1]))
    assert "[22., 22., 22., 22.]" in shown["text/plain"]
    assert "Rank 1: The GPU has not got past all_reduce at train.py" in shown["text/plain"]
    with pytest.warns(RuntimeWarning, match="do not have their values yet"):
        assert cluster.eval("constant.sum().item()") == [84, 84]
    assert not cluster.execute("rank, constant.shape").caveats


def test_a_cell_that_would_wait_for_the_gpu_is_refused(run):
    cluster = run(UNEVEN.format(""))
    for call in ("synchronize", "empty_cache"):
        with pytest.raises(nbdist.RankError, match=rf"rank 1: .*torch.cuda.{call}\(\) would wait"):
            cluster.eval(f"torch.cuda.{call}()")
    assert memory_report(cluster)


def test_a_cell_that_gets_stuck_all_the_same_is_freed(run):
    cluster = run(UNEVEN.format(""))
    code = """
for _ in range(2):  # the interrupt may come before the cell is stuck
    try:
        print("inside")
        torch.cuda.default_stream().synchronize()
    except KeyboardInterrupt:
        pass
"""
    asking = threading.Thread(target=cluster.execute, args=[code, [1]], daemon=True)
    asking.start()
    cluster.wait_for(lambda state: "inside" in state.ranks[1].output.lines())
    cluster.interrupt()
    asking.join()
    assert cluster.eval(SUM) == [3, 3]


def test_more_compares_than_torch_has_streams_all_compute(run):
    cluster = run(UNEVEN.format(""))
    for factor in range(40):
        comparison = compare_ranks(cluster, f"constant * {factor}")
        assert comparison.same
    assert "819, 819" in comparison.groups[0].summary
    assert comparison.notes[0].startswith("Rank 1: The GPU has not got past all_reduce")


def test_nothing_waits_for_a_locked_allocator(run):
    cluster = run(ALONE.format(options="", wait=ALLOCATE))
    for code in ("total + 1", "torch.cuda.memory_allocated()"):
        with pytest.raises(nbdist.RankError, match="allocator locked"):
            cluster.eval(code, [0])
    with pytest.raises(nbdist.NbdistError, match="allocator locked"):
        memory_report(cluster, [0])
    assert cluster.state.ranks[0].memory.reserved > 0
    cluster.interrupt()
    assert cluster.eval(SUM) == [3, 3]


def gpus_of(pid):
    pynvml.nvmlInit()
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    running = map(pynvml.nvmlDeviceGetComputeRunningProcesses, handles)
    return [gpu for gpu, processes in enumerate(running) if pid in [p.pid for p in processes]]


@pytest.mark.simulated  # in a container, NVML's pids are not ours
@pytest.mark.parametrize("then", ["breakpoint()", "total.item()"])
def test_a_script_without_set_device_gets_no_context_on_gpu_0(run, then):
    cluster = run(f"""
        dist.init_process_group("nccl")
        train(3)
        total = torch.ones(1, device=device)
        if rank == 1:
            dist.all_reduce(total)
            {then}
            pass
    """)
    assert compare_ranks(cluster, "model.module.weight").same
    assert not cluster.execute("print(model.module.bias)").errors
    assert gpus_of(cluster.state.ranks[1].pid) == [1]


@pytest.mark.parametrize("switches", [AS_IT_IS, switch("SIMGPU_ABORT_SCRIBBLES=1")])
@pytest.mark.parametrize("options", ["", "device_id=device"])
def test_freeing_puts_the_weights_back_and_says_what_else_is_spoilt(run, options, switches):
    cluster = run(UNEVEN.format(options), switches=switches)
    cluster.interrupt()
    weights = compare_ranks(cluster, "model")
    assert weights.same
    (warning,) = weights.notes
    assert "On rank 1, all_reduce at train.py" in warning
    assert "weights were put back" in warning
    assert warning in cluster.state.notices
    assert warning in cluster.why().evidence
    assert cluster.why().cause not in ("replicas-diverged", "non-finite")
    cluster.eval("train(2)")
    assert compare_ranks(cluster, "model").same


def test_freeing_says_so_when_it_cannot_put_weights_back(run):
    cluster = run("""
        weights = connect()
        gradient = torch.ones_like(weights)
        if rank == 1:
            dist.all_reduce(gradient)
            weights -= gradient
        weights.item()
    """)
    cluster.interrupt()
    (warning,) = compare_ranks(cluster, "weights").notes
    assert "do not save them" in warning
    assert cluster.eval(SUM) == [3, 3]
