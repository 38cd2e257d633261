"""A slip of the hand in a library's name is not a matter of versions."""

import torch
import torch.distributed as dist
from placement import backend, device

dist.init_process_group(backend)
total = torch.zeroes(2, device=device)  # <- here
dist.all_reduce(total)
