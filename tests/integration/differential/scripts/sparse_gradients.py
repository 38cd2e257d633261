import torch
from job import (
    DDP,
    data,
    device,
    rank,
    train,
)
from torch import nn

model = DDP(nn.Embedding(20, 4, sparse=True).to(device))
optimizer = torch.optim.SparseAdam(model.parameters())


def looked_up(model):
    return model(torch.randint(20, (3 + rank,), generator=data).to(device)).square().mean()


train(model, optimizer, loss_of=looked_up)
