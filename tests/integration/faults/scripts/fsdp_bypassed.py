"""A layer is called around its FSDP wrapper."""

import torch
import torch.distributed as dist
from placement import backend, device
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

dist.init_process_group(backend)
net = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
model = FSDP(net, device_id=device, use_orig_params=True)
features = net[0](torch.ones(2, 8, device=device))  # <- here
