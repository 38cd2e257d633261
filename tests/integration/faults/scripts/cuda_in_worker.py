"""The collator moves its batch to the GPU, in a forked worker."""

import torch
import torch.distributed as dist
from placement import backend, device
from torch.utils.data import DataLoader


def collate(rows):
    return torch.tensor(rows).to(device)  # <- here


dist.init_process_group(backend)
for batch in DataLoader([1.0, 2.0], num_workers=1, collate_fn=collate):
    dist.all_reduce(batch)
