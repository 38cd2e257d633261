"""Written for torch 1.7."""

import torch
import torch.distributed as dist
from placement import backend

dist.init_process_group(backend)
torch.set_deterministic(True)  # <- here
