"""The script overwrites the launcher's port with one that nobody serves."""

import os
import socket

import torch.distributed as dist
from placement import backend

reserved = socket.socket()
reserved.bind(("127.0.0.1", 0))
os.environ["MASTER_PORT"] = str(reserved.getsockname()[1])
dist.init_process_group(backend)  # <- here
