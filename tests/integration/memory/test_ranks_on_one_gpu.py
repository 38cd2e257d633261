"""Two ranks that share a simulated GPU of 2 GiB."""

from pathlib import Path

import pytest

import nbdist
from nbdist import NbdistError
from nbdist.api import runs
from nbdist.bisection.safety import EQUAL_SHARES
from nbdist.operations.memory import memory_report
from nbdist.views.gauges import gauges
from tests.support import launch, rerun

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]

SCRIPT = Path(__file__).with_name("big.py")
SHARING = {"device": "cuda", "share_gpu": True, "env": {"CUDA_VISIBLE_DEVICES": "0"}}
MIB = 2**20
CONTEXT = 256 * MIB


@pytest.fixture(scope="module")
def warm():
    with launch(SCRIPT, warm=True, **SHARING) as cluster:
        yield cluster


@pytest.fixture
def ranks(warm, monkeypatch):
    monkeypatch.setattr(runs, "_current", warm)
    return warm


def run(cluster, batch_size=1, **options):
    return rerun(cluster, SCRIPT, "--batch-size", batch_size, **SHARING, **options)


def bar(cluster):
    with cluster.lock:
        return {share.label: share.bytes for share in gauges(cluster.state).shown[0].shares}


def test_the_bar_and_the_breakdown_keep_the_ranks_apart(ranks):
    assert run(ranks).outcome == "ok"
    ranks.execute(f"kept = torch.empty({300 * MIB}, dtype=torch.uint8, device=device)", [1])
    first, second = ranks.eval("torch.cuda.memory_allocated()")
    assert second == first + 300 * MIB
    expected = {"rank 0's tensors": first, "rank 1's tensors": second, "context": 2 * CONTEXT}
    assert ranks.wait_for(lambda _: expected.items() <= bar(ranks).items(), timeout=60), bar(ranks)
    beside = memory_report(ranks).beside[0]
    assert beside["our other ranks"] == CONTEXT + ranks.eval("torch.cuda.memory_reserved()")[1]
    assert (beside["context"], beside["other processes"]) == (CONTEXT, 0)


def test_a_limit_binds_only_its_own_rank(ranks):
    verdict = run(ranks, 4, memory_limits={1: 200 * MIB})
    assert (verdict.cause, verdict.ranks) == ("device-oom", [1])
    assert "200 MiB limit" in verdict.summary


def test_a_full_gpu_is_not_blamed_on_a_rank_for_being_there(ranks):
    verdict = run(ranks, 10)  # fits when a rank is alone
    assert verdict.cause == "device-oom"
    assert "the ranks that share it" in " ".join([verdict.summary, *verdict.evidence])
    assert "set_device" not in " ".join(verdict.fixes)


def test_a_cell_is_searched_in_equal_parts(ranks):
    assert run(ranks).outcome == "ok"
    search = nbdist.bisect("size=1..16", cell="train_step(size)", steps=1)
    assert (search.status, search.fails) == ("done", search.fits + 1), search.findings()
    assert search._core.notices == [EQUAL_SHARES]
    (limit,) = {usage.limit for trial in search.trials for usage in trial.usage}
    assert 0.9 < limit / (1024 * MIB - CONTEXT) <= 1


@pytest.mark.exhaustive
def test_a_launch_is_searched_in_equal_parts_of_what_limits_leave(ranks):
    assert run(ranks).outcome == "ok"
    search = nbdist.bisect("batch_size=1..16", memory_limit={0: 600 * MIB})
    assert (search.status, search.fails) == ("done", search.fits + 1), search.findings()
    assert EQUAL_SHARES in search._core.notices
    for trial in search.trials:
        assert [usage.limit for usage in trial.usage] == [600 * MIB, 424 * MIB]
    assert run(ranks, search.fits).outcome == "ok"
    with pytest.raises(NbdistError, match="no memory left for rank 1"):
        nbdist.bisect("batch_size=1..16", memory_limit={0: "2GiB"})
