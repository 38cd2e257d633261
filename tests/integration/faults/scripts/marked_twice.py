"""One layer in two reentrant checkpoints."""

import torch
import torch.distributed as dist
from placement import backend, device
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

dist.init_process_group(backend)
rank = dist.get_rank()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.extra = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        x = self.extra(x)
        for _ in range(2):
            x = checkpoint(self.body, x, use_reentrant=True)
        return x


torch.manual_seed(rank)
model = DistributedDataParallel(Net().to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(2, 4, device=device)).sum().backward()  # <- here
    optimizer.step()
