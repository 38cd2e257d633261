"""Labels are numbered from 1."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from placement import backend, device
from torch import nn
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group(backend)
rank = dist.get_rank()
model = DistributedDataParallel(nn.Linear(4, 3).to(device))
labels = torch.tensor([1, -100, 2 + rank], device=device)
loss = F.cross_entropy(model(torch.randn(3, 4, device=device)), labels)  # <- here
loss.backward()
