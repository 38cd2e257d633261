import torch
from job import (
    device,
    replica,
    train,
)
from torch.utils.data import DataLoader, DistributedSampler

model, optimizer = replica()
rows = torch.randn(24, 8)
sampler = DistributedSampler(rows)
loader = DataLoader(rows, 4, sampler=sampler, num_workers=1, persistent_workers=True)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for x in loader:
        train(model, optimizer, 1, lambda model, x=x: model(x.to(device)).square().mean())
