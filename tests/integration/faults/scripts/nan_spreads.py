"""One rank's NaN reaches every rank's gradients, and all of them raise."""

import torch
import torch.distributed as dist
from placement import backend, device
from torch import nn
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group(backend)
rank = dist.get_rank()
model = DistributedDataParallel(nn.Linear(2, 1).to(device))
batch = (torch.ones(2, device=device) * (0.5 - rank)).log()
model(batch).sum().backward()
nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)  # <- here
