import torch
from job import (
    record,
    replica,
    train,
)
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

model, optimizer = replica()
with torch.device("meta"), FlopCounterMode(display=False) as flops:
    for length in range(1, 13):
        twin = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 1))
        twin(torch.randn(length, 8)).sum().backward()
        torch.optim.SGD(twin.parameters(), lr=0.1).step()
record(flops.get_total_flops())
train(model, optimizer)
