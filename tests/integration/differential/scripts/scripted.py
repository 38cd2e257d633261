import torch
from job import (
    batch,
    network,
    record,
    replica,
    train,
)

model, optimizer = replica(torch.jit.script(network()))
train(model, optimizer)
frozen = torch.jit.freeze(torch.jit.script(network().eval()))
record(frozen(batch()))
