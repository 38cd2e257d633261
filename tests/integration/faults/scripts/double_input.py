"""One rank's batch is float64."""

import torch
import torch.distributed as dist
from placement import backend, device
from torch import nn
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group(backend)
rank = dist.get_rank()
model = DistributedDataParallel(nn.Sequential(nn.Linear(4, 2)).to(device))
batch = torch.randn(3, 4, dtype=torch.float64 if rank == 1 else torch.float32, device=device)
loss = model(batch).sum()  # <- here
loss.backward()
