"""One rank's batch holds an added token."""

import torch
import torch.distributed as dist
from placement import backend, device
from torch import nn
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group(backend)
rank = dist.get_rank()
net = nn.Sequential()
net.add_module("wte", nn.Embedding(10, 4))
model = DistributedDataParallel(net.to(device))
loss = model(torch.tensor([[1, 2, 10 if rank == 1 else 3]], device=device)).sum()  # <- here
loss.backward()
