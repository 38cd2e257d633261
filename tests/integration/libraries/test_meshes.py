"""Tensor parallelism, pipelines, and FSDP over tensor parallelism."""

from pathlib import Path

import pytest

from tests.support import marked_line, rerun, shared_clusters

SCRIPT = Path(__file__).with_name("mesh.py")

pytestmark = pytest.mark.exhaustive


@pytest.fixture(scope="module")
def cluster_on():
    with shared_clusters(SCRIPT, "tp", warm=True) as cluster_on:
        yield cluster_on


@pytest.fixture
def run(cluster_on, device):
    def run(mode, fault="none", nproc=2):
        nproc = 4 if mode == "2d" else nproc
        return rerun(cluster_on(device), SCRIPT, mode, "--fault", fault, nproc=nproc)

    return run


@pytest.mark.parametrize(
    ("mode", "fault", "wrappers"),
    [
        ("tp", "none", ["parallelize_module"]),
        ("tp", "split-batch", ["parallelize_module"]),
        ("pp", "none", ["PipelineStage"]),
        ("2d", "none", ["parallelize_module", "fully_shard"]),
    ],
)
def test_a_healthy_run_has_a_distribute_stage(run, cluster_on, device, mode, fault, wrappers):
    verdict = run(mode, fault)
    assert verdict.outcome == "ok", verdict
    stages = cluster_on(device).state.ranks[1].stages
    assert [s.facts["wrapper"] for s in stages if s.stage == "distribute"] == wrappers


def test_a_group_is_named_by_its_dimension(run):
    verdict = run("tp", "log")
    assert verdict.cause == "collective-mismatch"
    assert " in the tp group of ranks [0, 1]" in " ".join([verdict.summary, *verdict.evidence])


@pytest.mark.parametrize(
    ("mode", "fault", "cause"),
    [
        ("tp", "own-data", "data-coverage"),
        ("2d", "own-data", "data-coverage"),
        ("2d", "same-data", "duplicate-data"),
    ],
)
def test_advice_on_data_uses_the_data_parallel_rank(run, mode, fault, cause):
    verdict = run(mode, fault)
    assert (verdict.outcome, verdict.cause, verdict.also) == ("suspect", cause, [])
    assert "by the data-parallel rank" in verdict.fixes[0]
    assert ('mesh["dp"].get_local_rank()' in verdict.fixes[0]) == (mode == "2d")


def test_a_layer_that_is_not_split_starts_with_different_weights(run):
    verdict = run("tp", "own-seed")
    assert (verdict.cause, verdict.ranks) == ("replicas-diverged", [0, 1]), verdict
    assert "the same seed" in verdict.fixes[0]


def test_pipelines_that_share_no_gradients(run):
    verdict = run("pp", "unaveraged", nproc=4)
    assert (verdict.cause, verdict.ranks) == ("replicas-diverged", [0, 1, 2, 3]), verdict
    assert verdict.location.line == marked_line(SCRIPT, "optimizer.step()")
    assert run("pp", nproc=4).outcome == "ok"


def test_the_error_that_a_pipeline_wraps_is_shown(run):
    verdict = run("pp", "crash")
    assert "mat1 and mat2 shapes cannot be multiplied" in verdict.summary
    assert (verdict.ranks, verdict.location.line) == ([0], marked_line(SCRIPT))


def test_stages_with_different_numbers_of_microbatches(run):
    verdict = run("pp", "microbatches")
    assert (verdict.cause, verdict.ranks) == ("collective-mismatch", [1])
    assert "microbatches: rank 0 has 4, rank 1 has 2" in verdict.summary
