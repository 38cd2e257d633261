import torch
import torch.distributed as dist
from job import (
    batch,
    record,
    replica,
)

model, optimizer = replica()


@torch.compile(backend="eager")
def step(x):
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    dist.all_reduce(loss := loss.detach())
    return loss


for _ in range(3):
    record(step(batch()))
