"""Every rank calls itself rank 0."""

import torch.distributed as dist
from placement import backend

dist.init_process_group(backend, rank=0, world_size=2)  # <- here
dist.barrier()
