"""A decoder crashes in a DataLoader worker, and torch hears no SIGCHLD."""

import ctypes
import signal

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
            ctypes.string_at(0)  # <- here
        return torch.ones(2)


batches = iter(DataLoader(Rows(), num_workers=1))
signal.signal(signal.SIGCHLD, signal.SIG_DFL)
for batch in batches:
    dist.all_reduce(batch.to(device))
