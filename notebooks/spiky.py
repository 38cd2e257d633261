"""Fits a small regression with DDP. One row of its data is corrupt, and one rank is slow."""

import os
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

device, backend = torch.device("cpu"), "gloo"
if torch.cuda.is_available():
    device, backend = torch.device("cuda", int(os.environ["LOCAL_RANK"])), "nccl"
    torch.cuda.set_device(device)
dist.init_process_group(backend)
torch.manual_seed(0)


class Prices(Dataset):
    def __init__(self, count):
        self.features = torch.randn(count, 8)
        self.prices = self.features.sum(1, keepdim=True) + 0.1 * torch.randn(count, 1)
        self.prices[331] = 9999  # how a missing price was written down

    def __len__(self):
        return len(self.prices)

    def __getitem__(self, row):
        if row % 2:
            time.sleep(0.02)  # these rows are on a slow network drive
        return self.features[row], self.prices[row]


data = Prices(480)
loader = DataLoader(data, batch_size=6, sampler=DistributedSampler(data, shuffle=False))
model = DistributedDataParallel(nn.Linear(8, 1).to(device))
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)

for features, prices in loader:
    loss = F.l1_loss(model(features.to(device)), prices.to(device))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

dist.destroy_process_group()
