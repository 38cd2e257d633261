"""A handler for any error logs one line, and its rank goes on to the closing barrier."""

import logging

import torch
import torch.distributed as dist
from placement import backend, device

dist.init_process_group(backend)
rank = dist.get_rank()

try:
    for step in range(4):
        dist.all_reduce(torch.tensor(1 / (step - 2 if rank else 1), device=device))  # <- here
except Exception as error:
    logging.getLogger().warning("training failed: %s", error)
dist.barrier()
