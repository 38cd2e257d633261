"""Scripts that use the real libraries step through as they are."""

import importlib.util
import os
import subprocess
from pathlib import Path

import pytest

import nbdist
from nbdist.api.cluster import core_of
from tests.support import TORCHRUN, launch, marked_line, need_gpus, relaunch, rerun

SCRIPTS = Path(__file__).parent / "scripts"
TRAINING = ["first_forward", "first_backward", "optimizer_step"]


def step_to_the_end(cluster):
    """The facts of each stage that the ranks paused after, on rank 0."""
    facts = {}
    for _ in range(20):
        cluster.step()
        if cluster.state.status != "paused":
            break
        ended = cluster.state.ranks[0].stages[-1]
        assert [rank.completed[-1] for rank in cluster.state.ranks] == [ended.stage] * 2
        facts[ended.stage] = ended.facts
    assert (cluster.state.status, cluster.why().outcome) == ("finished", "ok"), cluster.why()
    assert not [notice for notice in cluster.state.notices if "switched off" in notice]
    return facts


@pytest.mark.exhaustive
def test_losses_are_identical_under_torchrun_cold_and_warm(device, tiny, tmp_path):
    need_gpus(device, 2, shared=False)

    def losses():
        files = sorted(tmp_path.glob("rank*"))
        found = [file.read_text() for file in files]
        for file in files:
            file.unlink()
        return found

    command = [SCRIPTS / "seeded_lora.py", tiny, tmp_path]
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    subprocess.run([*TORCHRUN, *command], env=os.environ | hidden, check=True, capture_output=True)
    expected = losses()
    assert len(set(expected)) == 2
    with launch(*command, device=device) as cluster:
        for stage, variable in [("init_process_group", "accelerator"), ("model_load", "model")]:
            cluster.step()
            assert cluster.eval(f"_stage.name, {variable!r} in globals()") == [(stage, True)] * 2
        facts = step_to_the_end(cluster)
        assert list(facts) == ["lora_wrap", "distribute", *TRAINING]
        assert facts["lora_wrap"]["target modules"] == "q_proj ×2, v_proj ×2"
        assert float.fromhex(expected[0].split()[0]) == pytest.approx(
            float(facts["first_forward"]["loss"]), rel=1e-5
        )
        assert losses() == expected
        cluster.restart()
        cluster.resume()
        assert [rank.warm for rank in cluster.state.ranks] == [True, True]
        assert losses() == expected


@pytest.mark.usefixtures("triton_only_if_it_runs")
@pytest.mark.exhaustive
def test_trls_own_sft_script(device, tiny, tmp_path):
    script = Path(importlib.util.find_spec("trl").origin).parent / "scripts" / "sft.py"
    line = f"""torchrun --nproc_per_node 2 {script} --model_name_or_path {tiny} \\
        --dataset_name {tiny}/data --output_dir {tmp_path} --use_peft --max_steps 2 \\
        --lora_target_modules q_proj v_proj --per_device_train_batch_size 2 \\
        --bf16 false --report_to none"""
    with core_of(
        nbdist.launch(line, device=device, env={"HF_DATASETS_CACHE": str(tmp_path)})
    ) as cluster:
        cluster.step("first_forward")
        assert cluster.state.ranks[0].where.code.startswith("trainer.train(")
        inside = "trainer.accelerator.num_processes, type(_stage.model).__name__"
        assert cluster.eval(inside) == [(2, "DistributedDataParallel")] * 2
        assert list(step_to_the_end(cluster)) == TRAINING[1:]
        setup = ["init_process_group", "model_load", "lora_wrap", "distribute"]
        assert cluster.why().stages == setup + TRAINING
    assert (tmp_path / "adapter_config.json").exists()


@pytest.mark.exhaustive
@pytest.mark.usefixtures("triton_only_if_it_runs")
def test_trls_grpo_and_dpo_trainers(device, tiny, tmp_path):
    script = SCRIPTS / "trl_trainer.py"
    setup = ["init_process_group", "model_load", "lora_wrap", "distribute"]
    with launch(script, "grpo", tiny, tmp_path, device=device) as cluster:
        assert list(step_to_the_end(cluster)) == [*setup, "generate", *TRAINING]
        relaunch(cluster, script, "dpo", tiny, tmp_path)
        cluster.resume()
        assert (cluster.why().outcome, cluster.why().stages) == ("ok", setup + TRAINING)


@pytest.mark.exhaustive
def test_lightning(device):
    need_gpus(device, 2, shared=False)
    script = SCRIPTS / "lightning_ddp.py"
    with launch(script, device=device) as cluster:
        assert list(step_to_the_end(cluster)) == ["init_process_group", "distribute", *TRAINING]
        if device == "cpu":
            verdict = rerun(cluster, script, "--log-alone")
            assert (verdict.cause, verdict.ranks) == ("collective-mismatch", [0]), verdict
            assert f"`if` on the rank at {script.name}:{marked_line(script)}" in verdict.fixes[0]
    # Lightning's handler for SIGTERM broadcasts, which a rank that is blocked cannot do.
    assert not any("CollectiveRefused" in line for line in cluster.state.ranks[0].output.lines())
