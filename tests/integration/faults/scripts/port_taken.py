"""The script opens a store on a port that is taken."""

import socket

import torch.distributed as dist
from placement import backend

dist.init_process_group(backend)
rank = dist.get_rank()
if rank == 0:
    holder = socket.create_server(("127.0.0.1", 0))
    port = holder.getsockname()[1]
    server = socket.create_server(("127.0.0.1", port))  # <- here
dist.barrier()
