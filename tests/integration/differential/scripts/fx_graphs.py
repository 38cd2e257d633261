import torch
from job import (
    batch,
    network,
    record,
    replica,
    train,
)
from torch.fx.experimental.proxy_tensor import make_fx

graph = torch.fx.symbolic_trace(network())
model, optimizer = replica(graph)
for _ in range(2):
    record(torch.fx.symbolic_trace(network()).code, make_fx(network())(batch()).code)
    train(model, optimizer, 2)
