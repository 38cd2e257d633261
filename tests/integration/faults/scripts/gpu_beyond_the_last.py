"""The GPU is chosen by a number that the machine does not have."""

import torch
import torch.distributed as dist

dist.init_process_group("nccl")
torch.cuda.set_device(torch.cuda.device_count() + dist.get_rank())  # <- here
