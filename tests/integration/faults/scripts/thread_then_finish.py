"""A background save fails, and the run ends as if all were well."""

import threading

import torch
import torch.distributed as dist
from placement import backend

dist.init_process_group(backend)
rank = dist.get_rank()


def save():
    torch.save({}, "/no/such/folder/model.pt")  # <- here


if rank == 0:
    saver = threading.Thread(target=save)
    saver.start()
    saver.join()
dist.barrier()
