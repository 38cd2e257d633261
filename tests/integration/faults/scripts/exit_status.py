"""One rank gives up."""

import sys

import torch.distributed as dist
from placement import backend

dist.init_process_group(backend)
rank = dist.get_rank()
if rank == 1:
    sys.exit(3)  # <- here
dist.barrier()
