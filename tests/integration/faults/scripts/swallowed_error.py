"""A handler prints the error, and its rank finishes without the others."""

import traceback

import torch
import torch.distributed as dist
from placement import backend, device

dist.init_process_group(backend)
rank = dist.get_rank()


def main():
    rate = {0: 0.1}[rank]  # <- here
    dist.all_reduce(torch.tensor(rate, device=device))


try:
    main()
except KeyError:
    traceback.print_exc()
