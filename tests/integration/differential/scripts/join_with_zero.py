import torch
import torch.distributed as dist
from job import (
    DDP,
    network,
    rank,
    train,
)
from torch.distributed.algorithms.join import Join

model = DDP(network())
optimizer = dist.optim.ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
for _ in range(2):
    with Join([model, optimizer]):
        train(model, optimizer, 2 + rank)
optimizer.consolidate_state_dict()
