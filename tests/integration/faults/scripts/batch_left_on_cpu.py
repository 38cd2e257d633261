"""The model was moved to the GPU, and its batch was not."""

import torch
import torch.distributed as dist
from placement import backend, device
from torch import nn
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group(backend)
model = DistributedDataParallel(nn.Sequential(nn.Linear(4, 2)).to(device))
batch = torch.randn(3, 4)
model(batch).sum().backward()  # <- here
