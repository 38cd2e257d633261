"""The main thread misses the result of a thread that has died."""

import threading

import torch.distributed as dist
from placement import backend

dist.init_process_group(backend)
rank = dist.get_rank()
results = {}


def tokenize():
    results["ids"] = [3][rank]  # <- here


worker = threading.Thread(target=tokenize)
worker.start()
worker.join()
print(results["ids"])
dist.barrier()
