"""A stage's facts and memory take in the rest of its statement."""

import pytest

from nbdist.operations.memory import memory_report
from tests.support import launch, write_script

SCRIPT = """
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, GPT2Config

    device = "cuda:0" if torch.cuda.is_available() else "cpu"
    config = GPT2Config(n_layer=1, n_embd=64, n_head=2, vocab_size=8192)

    def load():
        return AutoModelForCausalLM.from_config(config)

    model = load().to(device, torch.bfloat16)
    weights = sum(weight.nbytes for weight in model.parameters())
    model = get_peft_model(model, LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True))
    model.requires_grad_(False)
    model.float()
    model.add_adapter("other", model.peft_config["default"]), model.requires_grad_(True)
    done = True
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, device):
    script = write_script(tmp_path_factory.mktemp("facts"), SCRIPT)
    with launch(script, nproc=1, device=device, warm=True, track_memory=True) as cluster:
        yield cluster


@pytest.mark.parametrize("pausing", [True, False])
def test_the_weights_belong_to_the_stage_whose_statement_moves_them(cluster, device, pausing):
    cluster.restart("model_load" if pausing else None)
    cluster.resume()
    state, weights = cluster.state, cluster.eval("weights")[0]
    load, lora, _ = state.ranks[0].stages
    assert (load.facts["dtype"], load.facts["placement"][:3]) == ("bfloat16", device[:3])
    assert weights <= load.memory_change < 1.1 * weights
    assert lora.memory_change < 0.1 * weights
    bars = memory_report(cluster).ranks[0].stages
    assert [bar.position for bar in bars] == ["model_load", "lora_wrap", "lora_wrap"]
    assert bars[0].of("trainable parameters") == weights

    mark = state.memory_history.marks[0]
    plotted = [point.used[0] for point in state.memory_history.points if point.time <= mark.time]
    assert (mark.stage, plotted[-1]) == ("model_load", load.memory_change)


def test_the_facts_are_those_at_the_pause(cluster):
    cluster.restart("lora_wrap")
    cluster.step("lora_wrap")
    assert cluster.state.ranks[0].stages[-1].facts["trainable"].endswith("(100.00%)")
