"""Several ranks on one GPU, over NCCL."""

import os

import pytest

from tests.support import launch, rerun, write_script

pytestmark = pytest.mark.gpu

FIRST_GPU = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
SHARING = {"device": "cuda", "share_gpu": True, "env": FIRST_GPU}

DDP = """
    import os, sys, torch, torch.distributed as dist
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    rank = dist.get_rank()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1, bias=False).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3 if rank == 1 and "--uneven" in sys.argv else 2):
        optimizer.zero_grad()
        loss = model(torch.full((1, 4), rank + 1.0, device="cuda")).sum()
        loss.backward()
        optimizer.step()
        loss.item()
"""
TRAINER = """
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
    config = GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    rows = [{"input_ids": [n, n + 1], "labels": [n, n + 1]} for n in range(16)]
    arguments = TrainingArguments(
        "out", max_steps=2, per_device_train_batch_size=2, save_strategy="no", report_to=[]
    )
    trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=rows)
    trainer.train()
    weights = sum(weight.sum().item() for weight in trainer.model.parameters())
"""


@pytest.mark.nccl
def test_three_ranks_train_on_one_gpu_and_their_hang_is_explained(tmp_path):
    script = write_script(tmp_path, DDP)
    with launch(script, nproc=3, warm=True, **SHARING) as cluster:
        cluster.step("first_backward")
        assert cluster.eval("model.module.weight.grad.tolist()") == [[[2.0] * 4]] * 3
        assert len({rank.memory.gpu for rank in cluster.state.ranks}) == 1
        assert any("3 ranks share 1 GPU" in notice for notice in cluster.state.notices)
        cluster.resume()
        assert (cluster.state.status, cluster.why().outcome) == ("finished", "ok")

        verdict = rerun(cluster, script, "--uneven", nproc=3, **SHARING)
        assert verdict.cause == "collective-mismatch"
        assert not any("HOSTID" in line for line in verdict.evidence)


@pytest.mark.exhaustive
def test_a_trainer_under_accelerate_needs_no_change(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = write_script(tmp_path, TRAINER)
    line = ("accelerate", "launch", "--multi_gpu", "--num_processes", "2", script)
    with launch(*line, nproc=None, **SHARING) as cluster:
        cluster.resume()
        assert (cluster.state.status, cluster.why().outcome) == ("finished", "ok")
        where = cluster.eval("arguments.process_index, arguments.world_size, str(arguments.device)")
        assert [tuple(entry) for entry in where] == [(0, 2, "cuda:0"), (1, 2, "cuda:0")]
        assert len(set(cluster.eval("weights"))) == 1
