"""Every write to /dev/full fails for want of space."""

import torch.distributed as dist
from placement import backend

dist.init_process_group(backend)
rank = dist.get_rank()
if rank == 0:
    with open("/dev/full", "wb", buffering=0) as file:  # noqa: PTH123
        file.write(b"weights")  # <- here
dist.barrier()
