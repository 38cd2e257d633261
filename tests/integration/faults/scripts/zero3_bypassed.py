"""Parameters in the state in which ZeRO-3 leaves them between forwards."""

import torch
import torch.distributed as dist
from placement import backend, device
from torch import nn

dist.init_process_group(backend)
model = nn.Sequential(nn.Embedding(10, 4)).to(device)
weight = model[0].weight
weight.ds_shape, weight.data = weight.shape, torch.empty(0, device=device)
model[0](torch.tensor([1], device=device))  # <- here
