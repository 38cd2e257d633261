import torch
from job import (
    batch,
    replica,
    train,
)


def with_penalty(model):
    x = batch().requires_grad_()
    score = model(x).mean()
    (slope,) = torch.autograd.grad(score, x, create_graph=True)
    return score + slope.square().sum()


train(*replica(), loss_of=with_penalty)
