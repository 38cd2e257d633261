"""A layer of a fully_shard model is called by itself."""

import torch
import torch.distributed as dist
from placement import backend, device
from torch import nn
from torch.distributed.fsdp import fully_shard

dist.init_process_group(backend)
model = fully_shard(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)))
features = model[0](torch.ones(2, 8, device=device))  # <- here
