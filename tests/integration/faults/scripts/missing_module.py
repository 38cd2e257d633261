"""A package that is not installed."""

import torch.distributed as dist
from placement import backend

dist.init_process_group(backend)
__import__("house_metrics")  # <- here
