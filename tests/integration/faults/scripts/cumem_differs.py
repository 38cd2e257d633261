"""An inference engine sets an NCCL variable on its own rank."""

import os

import torch.distributed as dist
from placement import backend

if os.environ["RANK"] == "1":
    os.environ["NCCL_CUMEM_ENABLE"] = "0"
dist.init_process_group(backend)  # <- here
dist.barrier()
