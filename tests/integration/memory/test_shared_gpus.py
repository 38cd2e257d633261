"""Real runs on simulated GPUs of 2 GiB, of which other processes hold a part."""

import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import nbdist
from nbdist import NbdistError
from nbdist.api import runs
from nbdist.operations.memory import memory_report
from nbdist.views.gauges import gauges
from nbdist.views.rank_summaries import failures
from tests.support import launch, rerun
from tests.unit.diagnose.live.figures import adds_up

pytestmark = [pytest.mark.gpu(count=4), pytest.mark.simulated]

SCRIPT = Path(__file__).with_name("big.py")
MIB = 2**20
CONTEXT = 256 * MIB
HOLDER = """
import ctypes, sys
cuda, (gpu, count) = ctypes.CDLL(None), map(int, sys.argv[1:])
assert not cuda.cudaSetDevice(gpu)
assert not cuda.cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(count))
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def hold():
    """Starts a process that holds so many MiB of a GPU until the test ends, and gives its pid."""
    with ExitStack() as holders:

        def start(gpu, mib):
            command = [sys.executable, "-c", HOLDER, str(gpu), str(mib * MIB - CONTEXT)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            holder = holders.enter_context(subprocess.Popen(command, **pipes))
            assert holder.stdout.readline()
            return holder.pid

        yield start


@pytest.fixture(scope="module")
def warm():
    with launch(SCRIPT, device="cuda", warm=True) as cluster:
        yield cluster


@pytest.fixture
def ranks(warm, monkeypatch):
    """The current launch."""
    monkeypatch.setattr(runs, "_current", warm)
    yield warm
    warm.release()


def run(cluster, batch_size=1, **options):
    return rerun(cluster, SCRIPT, "--batch-size", batch_size, device="cuda", **options)


def bars(cluster):
    with cluster.lock:
        return [{s.label: s.bytes for s in gauge.shares} for gauge in gauges(cluster.state).shown]


def test_the_headline_the_bars_and_the_breakdown_agree(ranks):
    verdict = run(ranks, 24)
    assert (verdict.cause, sorted(verdict.ranks)) == ("device-oom", [0, 1])
    assert adds_up(verdict.summary), verdict.summary
    assert ranks.wait_for(lambda _: bars(ranks)[1].get("context") == CONTEXT, timeout=60)
    report = memory_report(ranks)
    rows = {"tensors": report.ranks[1].now.total, **report.beside[1]}
    assert bars(ranks)[1] == {name: rows[name] for name in ("tensors", "cache", "context")}
    assert "context 256 MiB" in verdict.summary
    held = report.ranks[1].now
    assert held.of("other tensors") // MIB == 24 * 16  # the batch
    # Less a cuBLAS workspace, which is assumed from the start of forward.
    assert held.of("activations and temporaries") == pytest.approx(2 * 24 * 16 * MIB, abs=9 * MIB)
    assert sum("raised OutOfMemoryError" in line for line in verdict.evidence) == 1
    assert len(failures(ranks.state)) == 1


def test_the_gpu_that_refused_is_blamed_and_the_advice_works(ranks, hold):
    culprit, bystander = hold(1, 1900), hold(3, 2000)
    verdict = run(ranks)
    assert (verdict.cause, verdict.confidence, verdict.ranks) == ("gpu-occupied", "proven", [1])
    assert verdict.summary.endswith("of GPU 1.")
    assert f"pid {culprit} " in verdict.fixes[1]
    assert str(bystander) not in " ".join(verdict.fixes)
    assert "`-n 2 --env CUDA_VISIBLE_DEVICES=0,2`" in verdict.fixes[0]
    assert nbdist.doctor().ranks == [1]

    assert run(ranks, env={"CUDA_VISIBLE_DEVICES": "0,2"}).outcome == "ok"
    assert nbdist.doctor().summary == "This machine is ready for 2 ranks on CUDA."
    assert nbdist.doctor(str(SCRIPT)).ranks == [1, 3]


def test_a_neighbour_is_blamed_only_for_a_batch_that_fits_an_empty_gpu(ranks, hold):
    hold(0, 556)
    verdict = run(ranks, 24)
    assert (verdict.cause, sorted(verdict.ranks), verdict.also) == ("device-oom", [0, 1], [])
    assert verdict.fixes[0].startswith("Halve the batch size")

    verdict = run(ranks, 24, nproc=1)
    assert (verdict.cause, verdict.confidence) == ("gpu-occupied", "likely")
    assert "will not fix this" not in " ".join(verdict.fixes)


def test_a_cell_is_searched_within_what_is_free(ranks, hold):
    neighbour = hold(1, 1200)
    assert run(ranks).outcome == "ok"
    search = nbdist.bisect("size=1..64", cell="train_step(size)", steps=1)
    assert (search.status, search.fails) == ("done", search.fits + 1)
    assert search._core.notices[0].startswith(f"GPU 1 is also used by pid {neighbour}")
    free = 2048 * MIB - 1200 * MIB - CONTEXT
    assert 0.7 * free < search.trials[-1].usage[1].limit < 0.8 * free
    assert ranks.eval(f"torch.empty({int(0.85 * free)}, dtype=torch.uint8, device=device).ndim")


def test_a_launch_is_searched_within_what_is_free_also_after_a_trial_is_opened(ranks, hold):
    neighbour = hold(0, 1200)
    assert run(ranks, nproc=1).outcome == "ok"
    search = nbdist.bisect("batch_size=1..64")
    assert (search.status, search.fails) == ("done", search.fits + 1), search.findings()
    assert f"GPU 0 is also used by pid {neighbour}" in " ".join(search._core.notices)
    assert run(ranks, search.fits, nproc=1).outcome == "ok"
    with pytest.raises(NbdistError, match="%dist_stop"):
        search.try_value(1)
    assert search.status == "done"

    runs._current = None  # or opening a trial would stop the module's ranks for good
    ranks.release()
    with search.open() as opened:
        assert opened.why().cause == "device-oom"
        search.try_value(search.fits)
        assert (search.wait().status, search.trials[-1].outcome) == ("done", "ok")


def test_the_bars_of_a_stopped_run_are_read_after_its_ranks_have_gone(ranks, hold):
    neighbour = hold(1, 300)
    run(ranks)
    assert ranks.wait_for(lambda _: "context" in bars(ranks)[0], timeout=60)
    ranks.stop()
    assert [gauge.used for gauge in gauges(ranks.state).shown] == [0, 300 * MIB, 0, 0]
    (label,) = bars(ranks)[1]
    assert label.startswith(f"pid {neighbour} ")
