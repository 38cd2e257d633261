"""The backend is fixed, and there is no GPU."""

import torch.distributed as dist

dist.init_process_group("nccl")  # <- here
