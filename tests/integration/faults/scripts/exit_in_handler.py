"""The error is hidden behind a bare exit status."""

import os

import torch.distributed as dist
from placement import backend

dist.init_process_group(backend)
rank = dist.get_rank()


def rate(config):
    return config["lr"]  # <- here


try:
    rate({} if rank == 1 else {"lr": 0.1})
except KeyError:
    os._exit(1)
dist.barrier()
