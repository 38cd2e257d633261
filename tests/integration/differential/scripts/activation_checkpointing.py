import torch
from job import (
    device,
    replica,
    train,
)
from torch import nn
from torch.utils.checkpoint import checkpoint


class Recomputed(nn.Sequential):
    def forward(self, x):
        x = checkpoint(self[1], self[0](x), use_reentrant=False)
        with torch.autograd.graph.save_on_cpu():
            return checkpoint(self[2], x, use_reentrant=True)


train(*replica(Recomputed(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 4)).to(device)))
