"""Out-of-memory verdicts on real ranks, under a limit and on the host."""

import re

import pytest

from tests.integration.memory.trained import LAYER_BYTES, LAYERS, MIB
from tests.support import marked_line

WEIGHTS = LAYERS * LAYER_BYTES


def advice(verdict):
    return " ".join(verdict.fixes)


def test_too_large_a_batch(trainings):
    verdict = trainings.run(batch=2048, limit=16 * MIB)
    assert (verdict.cause, verdict.confidence) == ("device-oom", "proven")
    assert verdict.stage == "first_forward"
    assert verdict.location.line == marked_line(trainings.script, "# <- forward")
    assert "asking for 2.0 MiB more" in verdict.summary
    assert "16.0 MiB limit on tensor bytes" in verdict.summary
    assert verdict.evidence[0].startswith("Held then: activations 10.0 MiB")
    assert verdict.fixes[0].startswith("Halve the batch size")
    assert "`%dist_bisect batch_size=1..2048`" in verdict.fixes[0]
    assert all(re.search(r"saves [a-z ]*[\d.]+ [KM]iB", fix) for fix in verdict.fixes)
    assert "no_grad" not in advice(verdict)


def test_no_batch_helps_when_the_optimizer_does_not_fit(trainings):
    limit = int(4.5 * WEIGHTS)
    verdict = trainings.run(batch=8, limit=limit)
    assert verdict.stage == "optimizer_step"
    assert "optimizer state alone need 5.0 MiB" in verdict.summary
    assert "Halve" not in advice(verdict)
    assert "with FSDP" in advice(verdict)
    assert trainings.run("fsdp2", batch=8, limit=limit).outcome == "ok"  # the advice is good


def test_the_optimizer_steps_own_temporaries_are_not_put_down_to_the_batch(trainings):
    peak = trainings.report(batch=8).ranks[0].peak_bytes
    verdict = trainings.run(batch=8, limit=peak - 1)
    assert "in the optimizer step" in verdict.summary
    assert "fused=True" in verdict.fixes[0]
    assert not re.search("Halve|checkpointing|dist_bisect", advice(verdict))


def test_no_batch_helps_when_the_weights_do_not_fit(trainings):
    verdict = trainings.run(limit=WEIGHTS * 3 // 4)
    assert (verdict.cause, verdict.stage) == ("device-oom", "after_init_process_group")
    assert "The weights alone need" in verdict.summary
    assert "Halve" not in advice(verdict)
    assert "bf16" in advice(verdict)


def test_a_leak_is_blamed_and_not_the_batch(trainings):
    peak = trainings.report("ddp", 1024).ranks[0].peak_bytes
    verdict = trainings.run("ddp", 1024, "history", limit=peak + int(4.5 * MIB))
    line = marked_line(trainings.script, "# <- history")
    assert "growing step after step" in verdict.summary
    assert [fix.partition(",")[0] for fix in verdict.fixes] == [f"At train.py:{line}"]


@pytest.mark.parametrize("through_torch", [0, 1])
def test_the_host_refuses(trainings, through_torch):
    verdict = trainings.run("ddp", through_torch, "vast")
    assert verdict.cause == "host-oom"
    assert "ran out of host RAM" in verdict.summary
    assert ("check the shapes" in advice(verdict)) == through_torch
