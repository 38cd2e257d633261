"""Fits a small regression with DDP on the CPU, with the settings in a JSON file."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

settings = json.loads(Path(sys.argv[1]).read_text())
dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
rows = torch.randn(3200, 8)
model = nn.parallel.DistributedDataParallel(nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=settings["lr"])
schedule = torch.optim.lr_scheduler.StepLR(optimizer, settings["decay_every"], gamma=0.3)

for batch in rows[rank::world_size].split(32):
    loss = nn.functional.mse_loss(model(batch), batch.sum(1, keepdim=True))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()

print(f"final loss {loss.item():.3f}")
dist.destroy_process_group()
