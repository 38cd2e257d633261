import torch
import torch.distributed as dist
from job import (
    DDP,
    loss_of,
    network,
    record,
)

net = network()
dist.optim._apply_optimizer_in_backward(torch.optim.SGD, net.parameters(), {"lr": 0.1})
model = DDP(net)
for _ in range(12):
    record(loss := loss_of(model))
    loss.backward()
