import torch
from job import (
    batch,
    record,
    replica,
    train,
)

model, optimizer = replica()
for strict in (True, False, True):
    program = torch.export.export(model.module, (batch(),), strict=strict)
    record([str(node.target) for node in program.graph.nodes], program.module()(batch()))
    train(model, optimizer, 1)
