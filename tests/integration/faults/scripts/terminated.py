"""SIGTERM reaches one rank."""

import signal

import torch.distributed as dist
from placement import backend

dist.init_process_group(backend)
rank = dist.get_rank()
if rank == 1:
    signal.raise_signal(signal.SIGTERM)  # <- here
dist.barrier()
