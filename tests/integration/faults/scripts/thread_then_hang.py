"""The thread that feeds one rank dies, and the rank waits for its batch."""

import queue
import threading

import torch
import torch.distributed as dist
from placement import backend, device

dist.init_process_group(backend)
rank = dist.get_rank()
batches = queue.Queue()


def feed():
    batches.put(torch.ones(2) * [1][rank])  # <- here


threading.Thread(target=feed, daemon=True).start()
dist.all_reduce(batches.get().to(device))
