"""Without set_device, every rank's `cuda` is GPU 0."""

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("nccl")
model = DistributedDataParallel(nn.Linear(4, 2).cuda())  # <- here
