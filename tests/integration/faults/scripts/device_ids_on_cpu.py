"""torch words this like a device_map error."""

import torch.distributed as dist
from placement import backend
from torch import nn
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group(backend)
rank = dist.get_rank()
model = DistributedDataParallel(nn.Linear(4, 2), device_ids=[rank])  # <- here
