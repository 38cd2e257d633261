"""DETAIL makes rank 0 wait for a group that the others never make."""

import os

import torch.distributed as dist
from placement import backend

if os.environ["RANK"] == "0":
    dist.set_debug_level(dist.DebugLevel.DETAIL)
dist.init_process_group(backend)  # <- here
dist.barrier()
