import torch
from job import (
    batch,
    record,
    replica,
    train,
)

model, optimizer = replica()
for _ in range(3):
    traced = torch.jit.trace(model.module, batch())
    record([node.kind() for node in traced.inlined_graph.nodes()], traced(batch()))
    train(model, optimizer, 1)
