"""One rank of three counts more words in its shard."""

import torch
import torch.distributed as dist
from placement import backend, device
from torch import nn
from torch.distributed.fsdp import fully_shard

dist.init_process_group(backend)
rank = dist.get_rank()
model = nn.Sequential(nn.Embedding(36 if rank == 2 else 30, 6), nn.Linear(6, 3))
fully_shard(model[0])
fully_shard(model)  # <- here
model(torch.tensor([rank], device=device))
