"""What the scripts share. Each is given a folder, and records its numbers there."""

import os
import sys
import warnings
from pathlib import Path

import libraries  # noqa: F401
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device, backend = torch.device("cpu"), "gloo"
if torch.cuda.is_available():
    device, backend = torch.device("cuda", int(os.environ["LOCAL_RANK"])), "nccl"
    torch.cuda.set_device(device)

out = Path(sys.argv[1])
out.mkdir(exist_ok=True)
data = torch.Generator().manual_seed(1 + rank)
torch.manual_seed(0)
dist.init_process_group(backend)
warnings.simplefilter("error", torch.jit.TracerWarning)


def record(*values):
    exact = [value.tolist() if torch.is_tensor(value) else value for value in values]
    with (out / f"rank{rank}.txt").open("a") as file:
        print(*exact, file=file)


def network():
    layers = nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)
    return nn.Sequential(*layers).to(device)


def adam(model):
    return torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.01)


def replica(net=None, **options):
    """A model under DDP, and its optimizer."""
    model = DDP(network() if net is None else net, **options)
    return model, adam(model)


def batch():
    return torch.randn(6, 8, generator=data).to(device)


def loss_of(model):
    return model(batch()).square().mean()


def train(model, optimizer, steps=12, loss_of=loss_of):
    """By default, for two steps more than nbdist watches closely."""
    for _ in range(steps):
        loss = loss_of(model)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        record(loss)
