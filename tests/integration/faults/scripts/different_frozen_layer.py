"""Only the main rank grows a frozen table, so DDP's broadcast differs in size."""

import torch.distributed as dist
from placement import backend, device
from torch import nn
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group(backend)
rank = dist.get_rank()
net = nn.ModuleDict({"words": nn.Embedding(10, 4), "head": nn.Linear(4, 2)})
if rank == 0:
    net["words"] = nn.Embedding(12, 4)
net["words"].requires_grad_(False)
model = DistributedDataParallel(net.to(device))  # <- here
