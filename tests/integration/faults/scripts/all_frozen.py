"""The name that should stay trainable matches nothing."""

import torch.distributed as dist
from placement import backend, device
from torch import nn
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group(backend)
net = nn.ModuleDict({"body": nn.Linear(4, 4), "head": nn.Linear(4, 2)})
for name, parameter in net.named_parameters():
    parameter.requires_grad = "classifier" in name
model = DistributedDataParallel(net.to(device))  # <- here
