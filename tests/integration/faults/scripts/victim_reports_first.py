"""The culprit closes its connections, and is still cleaning up when its peer fails."""

import threading

import torch
import torch.distributed as dist
from placement import backend, device

dist.init_process_group(backend)
rank = dist.get_rank()


def load():
    return int("seven" if rank == 1 else "7")  # <- here


try:
    load()
    dist.all_reduce(torch.ones(1, device=device))
except ValueError:
    dist.destroy_process_group()
    threading.Event().wait()
