"""The mask is on GPU 0 on every rank."""

import torch
import torch.distributed as dist
from placement import backend, device

dist.init_process_group(backend)
scores, mask = torch.ones(4, device=device), torch.ones(4, device="cuda:0")
masked = scores * mask  # <- here
dist.all_reduce(masked)
