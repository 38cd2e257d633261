"""Trains a tiny model on large batches: 16 MiB a sample. On a simulated 2 GiB GPU, 15 fit."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=1)
args = parser.parse_args()

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl")
torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(1024))
        self.head = nn.Linear(1024, 8)

    def forward(self, inputs):
        hidden = inputs * self.scale
        for _ in range(3):
            hidden = torch.relu(hidden + 1)
        return self.head(hidden.mean(1))


def train_step(batch_size):
    inputs = torch.full((batch_size, 4096, 1024), dist.get_rank() + 1.0, device=device)
    model(inputs).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


model = nn.parallel.DistributedDataParallel(Net().to(device), device_ids=[device])
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(2):
    train_step(args.batch_size)
