"""One rank leaves without unwinding."""

import os

import torch.distributed as dist
from placement import backend

dist.init_process_group(backend)
rank = dist.get_rank()
if rank == 1:
    os._exit(4)  # <- here
dist.barrier()
