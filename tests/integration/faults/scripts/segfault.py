"""Native code crashes on one rank."""

import ctypes

import torch.distributed as dist
from placement import backend

dist.init_process_group(backend)
rank = dist.get_rank()


def decode():
    return ctypes.string_at(0)  # <- here


if rank == 1:
    decode()
dist.barrier()
