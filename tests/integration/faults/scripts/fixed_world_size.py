"""Written for four ranks."""

import os

import torch.distributed as dist
from placement import backend

dist.init_process_group(backend, rank=int(os.environ["RANK"]), world_size=4)  # <- here
dist.barrier()
