"""DeepSpeed itself, under Trainer."""

import pytest

from tests.integration.deepspeed.conftest import TRAINER
from tests.support import cases_on_devices, cpu_only, rerun


@pytest.mark.parametrize(
    ("device", "line"), cases_on_devices(["--zero 1", "--zero 2 --lora", "--zero 3 --lora"])
)
def test_a_healthy_run_is_ok_and_its_steps_are_the_trainers(cluster_for, device, line):
    cluster = cluster_for(TRAINER, device)
    verdict = rerun(cluster, TRAINER, *line.split())
    assert verdict.outcome == "ok", verdict
    assert [rank.step for rank in cluster.state.ranks] == [4, 4]


@cpu_only
def test_a_save_on_one_rank_is_named(cluster_for, device):
    verdict = rerun(cluster_for(TRAINER, device), TRAINER, "--zero", 3, "--fault", "save")
    assert (verdict.cause, verdict.ranks, verdict.also) == ("collective-mismatch", [0], []), verdict
    assert "Every rank must call `save_model`" in verdict.fixes[0]
    assert "is_world_process_zero()" in TRAINER.read_text().splitlines()[verdict.location.line - 1]
