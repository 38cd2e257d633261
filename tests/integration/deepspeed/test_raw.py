"""DeepSpeed itself, under a hand-written loop."""

import pytest

import nbdist
from nbdist.operations.compare import compare_ranks
from nbdist.protocol.memory import RankReport
from nbdist.views.compare import comparison_text
from tests.integration.deepspeed.conftest import RAW
from tests.support import cases_on_devices, cpu_only, relaunch, rerun

MIB = 2**20
WIDTH = 512
PARAMETERS = 2 * WIDTH * WIDTH + 12 * WIDTH + 1

HEALTHY = ["--zero 1", "--zero 2 --dtype bfloat16", "--zero 3", "--zero 2 --dtype float16"]
# The cause, the ranks at fault, and words of the summary, the evidence or the fixes.
FAULTS = {
    "--zero 3 --fault save": ("collective-mismatch", [1], "Every rank must call `save_checkpoint`"),
    "--zero 3 --fault gather": ("collective-mismatch", [1], "must enter `GatheredParameters`"),
    "--zero 3 --fault branch": ("collective-mismatch", [1], "Rank 1 skipped `extra`,"),
    "--zero 2 --fault branch": ("collective-mismatch", [1], "Rank 1 skipped `extra`,"),
    "--zero 2 --fault nan": ("non-finite", [1], "DeepSpeed skipped step 4"),
    "--zero 3 --fault same-data": ("duplicate-data", [0, 1], "identical batches"),
    "--zero 3 --fault left-out": ("optimizer-detached", [0, 1], "head.weight"),
    "--zero 3 --fault bypass": ("sharded-param-access", [1], "GatheredParameters"),
    "--zero 2 --fault batch": ("user-error", [0, 1], "`train_batch_size` to 16"),
}


@pytest.mark.parametrize(
    ("device", "line"),
    cases_on_devices(HEALTHY, core=[HEALTHY[-1]], only_on={HEALTHY[-1]: "cuda"}),
)
def test_a_healthy_run_is_ok_and_its_steps_are_the_engines(cluster_for, device, line):
    cluster = cluster_for(RAW, device)
    verdict = rerun(cluster, RAW, *line.split())
    assert (verdict.outcome, cluster.state.notices) == ("ok", []), verdict
    assert [rank.step for rank in cluster.state.ranks] == [6, 6]
    if "--dtype float16" in line:
        assert min(cluster.eval("engine.skipped_steps")) > 0


@pytest.mark.parametrize(
    ("device", "line"), cases_on_devices(FAULTS, core=["--zero 3 --fault branch"])
)
def test_a_fault_is_named_in_deepspeeds_terms(cluster_for, device, line):
    cause, ranks, words = FAULTS[line]
    verdict = rerun(cluster_for(RAW, device), RAW, *line.split())
    assert (verdict.cause, sorted(verdict.ranks), verdict.also) == (cause, ranks, []), verdict
    assert words in " ".join([verdict.summary, *verdict.evidence, *verdict.fixes])
    if cause == "collective-mismatch":
        assert RAW.read_text().splitlines()[verdict.location.line - 1].strip().startswith("if ")


@pytest.mark.parametrize(("device", "zero"), cases_on_devices(["2", "3"]))
def test_partitions_are_read_at_a_pause(cluster_for, device, zero):
    cluster = cluster_for(RAW, device)
    relaunch(cluster, RAW, "--zero", zero, "--width", WIDTH, track_memory=True)
    cluster.resume(until_step=2)
    assert cluster.eval("[engine.global_steps, engine.micro_steps]") == [[2, 4]] * 2

    weights, state = (compare_ranks(cluster, name) for name in ("model", "optimizer"))
    assert f"{PARAMETERS:,} float32 elements" in comparison_text(weights)
    assert (weights.same, weights.unread) == (zero == "2", [])
    assert "shards are meant to differ" in comparison_text(state)
    differing = {difference.path for difference in state.groups[1].differences}
    assert {"master_weights.0", "state.0.exp_avg", "state.1.exp_avg_sq"} <= differing
    bare = compare_ranks(cluster, "model.head.weight.data")
    assert (bare.same, "could not be read" in comparison_text(bare)) == (zero == "2", zero == "3")

    whole = 4 * PARAMETERS
    for report in cluster.ask("memory_report", RankReport, [0, 1]).values():
        parts = report.now.parts
        share = {"2": whole, "3": whole / 2}[zero]
        assert parts["trainable parameters"] == pytest.approx(share, rel=0.01)
        copies = {"2": 3, "3": 2}[zero]  # in float32, ZeRO-3's master weights are the partitions
        assert parts["optimizer state"] == pytest.approx(copies * whole / 2, rel=0.01)
        assert report.peak.parts["gradients"] >= 0.99 * whole / 2


@cpu_only
def test_the_batch_that_a_search_finds_fits_beside_the_optimizers_state(cluster_for, device):
    cluster, options = (
        cluster_for(RAW, device),
        ["--zero", "2", "--width", str(WIDTH), "--steps", "3"],
    )
    command = [str(RAW), *options, "--batch", "4"]
    search = nbdist.bisect("batch=512..1024", command, device="cpu", memory_limit=16 * MIB)

    def cause(batch):
        return rerun(cluster, RAW, *options, "--batch", batch, memory_limits={None: 16 * MIB}).cause

    assert (cause(search.fits), cause(search.fits + 1)) == (None, "device-oom")
