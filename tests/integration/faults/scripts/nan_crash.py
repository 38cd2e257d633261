"""A NaN surfaces as an error about something else."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from placement import backend, device

dist.init_process_group(backend)
rank = dist.get_rank()
probabilities = (torch.ones(2, device=device) * (0.5 - rank)).sqrt()
loss = F.binary_cross_entropy(probabilities, torch.ones(2, device=device))  # <- here
dist.barrier()
