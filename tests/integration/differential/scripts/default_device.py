import torch
from job import (
    device,
    rank,
    replica,
    train,
)
from torch import nn

torch.set_default_device(device)
torch.set_default_dtype(torch.float64)
torch.use_deterministic_algorithms(True, warn_only=True)
torch.manual_seed(rank)
model, optimizer = replica(nn.Linear(8, 4, dtype=torch.complex128))
train(model, optimizer, 12, lambda model: model(torch.randn(6, 8) * 1j).abs().mean())
