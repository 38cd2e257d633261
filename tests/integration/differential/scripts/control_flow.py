import torch
from job import (
    batch,
    device,
    record,
    replica,
    train,
)
from torch import nn


class Branching(nn.Linear):
    def forward(self, x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (super().forward(x),))


net = Branching(8, 4).to(device)
with torch.no_grad():
    record(net(batch()))
train(*replica(), 2)
