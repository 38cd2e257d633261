"""The last thing that a rank computes fails, and nothing reads its result."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from placement import backend, device

dist.init_process_group(backend)
ids, table = torch.tensor([3 + dist.get_rank()], device=device), torch.ones(4, 2, device=device)
rows = F.embedding(ids, table)  # <- here
