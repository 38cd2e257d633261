"""One rank indexes past the end of a plain list."""

import torch.distributed as dist
from placement import backend

dist.init_process_group(backend)
rank = dist.get_rank()
rates = [0.1, 0.01]
rate = rates[2 if rank == 1 else 0]  # <- here
dist.barrier()
