"""Two ranks fail for reasons of their own, one after the other."""

import contextlib

import torch.distributed as dist
from placement import backend

dist.init_process_group(backend)
rank = dist.get_rank()
dist.barrier()  # or rank 1 may leave while rank 0 is still connecting
if rank == 1:
    try:
        {}["lr"]  # <- here
    finally:
        dist.destroy_process_group()
with contextlib.suppress(RuntimeError):
    dist.barrier()
int("seven")
