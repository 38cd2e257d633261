import torch
from job import (
    device,
    network,
    record,
    replica,
    train,
)
from torch.utils.flop_counter import FlopCounterMode

model, optimizer = replica()
twin = network()
for measured in (twin, model):
    with FlopCounterMode(display=False) as flops:
        for length in range(1, 13):
            measured(torch.ones(length, 8, device=device)).sum().backward()
    record(flops.get_total_flops())
model.zero_grad()
train(model, optimizer)
