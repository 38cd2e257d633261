"""The ranks make the same heads in different orders, which no collective would notice."""

import torch.distributed as dist
from placement import backend
from torch import nn
from torch.distributed.fsdp import fully_shard

dist.init_process_group(backend)
tasks = ["tone", "topic"] if dist.get_rank() else ["topic", "tone"]
model = nn.Module()
for task in tasks:
    model.add_module(task, nn.Linear(4, 4))
fully_shard(model)  # <- here
