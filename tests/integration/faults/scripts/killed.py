"""SIGKILL, with no sign of the OOM killer."""

import os
import signal

import torch.distributed as dist
from placement import backend

dist.init_process_group(backend)
rank = dist.get_rank()
if rank == 1:
    os.kill(os.getpid(), signal.SIGKILL)  # <- here
dist.barrier()
