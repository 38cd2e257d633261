import torch
import torch.distributed as dist
from job import (
    DDP,
    batch,
    network,
    record,
    world,
)

model = DDP(network())
optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")
x = batch()


def closure():
    optimizer.zero_grad()
    loss = model(x).square().mean()
    loss.backward()
    dist.all_reduce(loss := loss.detach())
    return loss / world


for _ in range(4):
    record(optimizer.step(closure))
