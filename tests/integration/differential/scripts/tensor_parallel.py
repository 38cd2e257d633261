import torch
import torch.distributed as dist
from job import (
    data,
    device,
    network,
    record,
    train,
    world,
)
from torch.distributed.tensor import parallel

mesh = dist.device_mesh.init_device_mesh(device.type, (world,))
plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
model = parallel.parallelize_module(network(), mesh, plan)
data.manual_seed(0)
train(model, torch.optim.SGD(model.parameters(), lr=0.1, foreach=False), 4)
record(model[0].weight.full_tensor().sum())
