"""One rank of three counts more classes in its shard."""

import torch.distributed as dist
from placement import backend, device
from torch import nn
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group(backend)
rank = dist.get_rank()
classes = 5 if rank == 0 else 4
net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, classes))
model = DistributedDataParallel(net.to(device))  # <- here
