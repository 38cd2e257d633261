"""Trainer, accelerate and peft. One import serves every script."""

import pytest

from tests.integration.silent.scripts import lines, verdict_on
from tests.support import launch, marked_line, write_script

pytestmark = pytest.mark.exhaustive

HEAD = """
    import torch
    from accelerate import Accelerator
    from accelerate.utils import send_to_device
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    torch.manual_seed(0)
    sizes = dict(hidden_size=16, intermediate_size=16, num_attention_heads=2, num_hidden_layers=1)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=32, **sizes))
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (96, 8))]
    lora = LoraConfig(r=2, target_modules=["q_proj"])
"""
TRAINER = """
    arguments = TrainingArguments(
        __file__ + ".out", per_device_train_batch_size=2, gradient_accumulation_steps=2,
        max_steps=11, warmup_steps=2, gradient_checkpointing=True, report_to="none",
        save_strategy="no", ddp_find_unused_parameters=False,
        gradient_checkpointing_kwargs={"use_reentrant": False},
    )
    Trainer(get_peft_model(model, lora), arguments, train_dataset=rows).train()
"""
OPTIMIZER = "optimizer = torch.optim.AdamW(model.parameters())"
ADAPTER = "model = get_peft_model(model, lora)"
LOADER = "loader = torch.utils.data.DataLoader(rows[:24], batch_size=2)"
SAMPLER = "sampler = torch.utils.data.DistributedSampler(rows[:24], 2, Accelerator().process_index)"
LOOP = """
    accelerator = Accelerator(gradient_accumulation_steps=2)
    {0} = accelerator.prepare({0})
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**send_to_device(batch, accelerator.device)).loss)
            optimizer.step()
            optimizer.zero_grad()
"""
WHOLE_LOOP = LOOP.format("model, optimizer, loader")
HERE = "  # <- here"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, device):
    first = write_script(tmp_path_factory.mktemp("libraries"), lines(HEAD))
    with launch(first, nproc=1, device=device) as cluster:
        cluster.resume()
        yield cluster


@pytest.mark.parametrize(
    "body", [[TRAINER], [ADAPTER, OPTIMIZER, LOADER, WHOLE_LOOP]], ids=["Trainer", "accelerate"]
)
def test_healthy(cluster, tmp_path, body):
    _, verdict = verdict_on(cluster, tmp_path, lines(HEAD, *body))
    assert (verdict.outcome, cluster.state.status) == ("ok", "finished"), verdict


@pytest.mark.parametrize(
    ("cause", "advice", "body"),
    [
        (
            "optimizer-detached",
            "after the adapter",
            [OPTIMIZER + HERE, ADAPTER, LOADER, WHOLE_LOOP],
        ),
        (
            "duplicate-data",
            "accelerator.prepare()",
            [ADAPTER, OPTIMIZER, LOADER + HERE, LOOP.format("model, optimizer")],
        ),
        (
            "data-coverage",
            "Shard the data only once",
            [ADAPTER, OPTIMIZER, SAMPLER + HERE, LOADER[:-1] + ", sampler=sampler)", WHOLE_LOOP],
        ),
    ],
    ids=["optimizer before LoRA", "loader not prepared", "sharded twice"],
)
def test_faults(cluster, tmp_path, cause, advice, body):
    """The healthy accelerate script above is each of these with its fix applied."""
    path, verdict = verdict_on(cluster, tmp_path, lines(HEAD, *body))
    assert (verdict.cause, verdict.ranks) == (cause, [0, 1]), verdict
    assert verdict.location.line == marked_line(path)
    assert advice in verdict.fixes[0]
