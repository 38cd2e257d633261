"""The loss is computed from a detached copy."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from placement import backend, device
from torch import nn
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group(backend)
model = DistributedDataParallel(nn.Linear(4, 2).to(device))
logits = model(torch.randn(3, 4, device=device))
best = logits.argmax(1)
scores = logits.detach()
loss = F.cross_entropy(scores, torch.tensor([0, 1, 0], device=device))
loss.backward()  # <- here
