"""Each rank spreads its model over both GPUs, as device_map="auto" does."""

import torch.distributed as dist
from placement import backend, device
from torch import nn
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group(backend)
net = nn.Sequential(nn.Linear(4, 4).to("cuda:0"), nn.Linear(4, 2).to("cuda:1"))
model = DistributedDataParallel(net, device_ids=[device])  # <- here
