"""The cleanup waits for peers that wait for the failed rank."""

import torch
import torch.distributed as dist
from placement import backend, device

dist.init_process_group(backend)
rank = dist.get_rank()
try:
    share = 1 / (1 - rank)  # <- here
    dist.all_reduce(torch.tensor(share, device=device))
finally:
    dist.barrier()
