import torch
from job import (
    device,
    replica,
    train,
)
from torch import nn
from torch.nn.utils import parametrizations, prune

net = nn.Sequential(nn.Linear(8, 8), nn.LazyLinear(8), nn.BatchNorm1d(8), nn.Linear(8, 4))
net.to(device)(torch.ones(2, 8, device=device))
parametrizations.spectral_norm(net[0])
parametrizations.weight_norm(net[1])
prune.l1_unstructured(net[3], "weight", 0.5)
train(*replica(net))
