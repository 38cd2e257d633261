"""A count is made on the CPU, where NCCL cannot reach it."""

import torch
import torch.distributed as dist
from placement import backend, device

dist.init_process_group(backend)
count = torch.tensor(len(torch.ones(3, device=device)))
dist.all_reduce(count)  # <- here
