"""A new thread's current GPU is 0, whatever the main thread has set."""

from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from placement import backend, device

dist.init_process_group(backend)
print("training on", device)


def share():
    dist.all_reduce(torch.ones(1).cuda())  # <- here


with ThreadPoolExecutor(1) as pool:
    pool.submit(share).result()
