"""A dataset raises in a DataLoader worker."""

import torch
import torch.distributed as dist
from placement import backend, device
from torch.utils.data import DataLoader

dist.init_process_group(backend)
rank = dist.get_rank()


class Rows:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        if rank == 1 and index == 2:
            return torch.ones(2, 2)[index]  # <- here
        return torch.ones(2)


for batch in DataLoader(Rows(), num_workers=1):
    dist.all_reduce(batch.to(device))
