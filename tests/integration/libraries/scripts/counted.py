"""Trains on simulated GPUs, and writes each rank's waits for its GPU, step by step, to a folder."""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

from tests.standins.gpu import counters

STEPS = 20  # twice as many as the checks of the first steps take

loop, binding, folder = sys.argv[1:]
rank = int(os.environ["LOCAL_RANK"])
device = torch.device("cuda", rank)
if binding == "set_device":
    torch.cuda.set_device(device)
torch.manual_seed(0)
counts = []


def step_ended():
    counts.append(counters.synchronizations())
    time.sleep(0.05)  # so that a debugger's threads take their readings during training too


def train_with_ddp():
    dist.init_process_group("nccl")
    net = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Dropout(), torch.nn.Linear(16, 4))
    model = torch.nn.parallel.DistributedDataParallel(net.to(device), device_ids=[rank])
    # Without set_device, Adam's check for graph capture would itself open a context on GPU 0.
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    for batch in (torch.randn(STEPS, 6, 12) + rank).to(device):
        inputs, targets = batch.split(8, 1)
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        step_ended()
    return net


def train_with_trainer():
    import transformers

    class Counting(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            step_ended()

    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 8, "vocab_size": 32}
    net = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (4 * STEPS, 8))]
    arguments = transformers.TrainingArguments(
        folder, max_steps=STEPS, per_device_train_batch_size=2, report_to="none", save_strategy="no"
    )
    transformers.Trainer(net, arguments, train_dataset=rows, callbacks=[Counting()]).train()
    return net


trained = train_with_ddp() if loop == "ddp" else train_with_trainer()
result = {
    "pid": os.getpid(),
    "waits": [count - counts[0] for count in counts],
    "weights": [weight.sum().item() for weight in trained.parameters()],
}
Path(folder, f"rank{rank}.json").write_text(json.dumps(result))
dist.destroy_process_group()
