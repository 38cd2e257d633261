"""The punctual rank is the one that raises."""

import threading
from datetime import timedelta

import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
if rank == 1:
    threading.Event().wait()  # <- here
dist.monitored_barrier(timeout=timedelta(seconds=1))
