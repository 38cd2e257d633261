import contextlib
from datetime import timedelta

import torch
import torch.distributed as dist
from job import (
    rank,
    record,
    replica,
    train,
)

model, optimizer = replica()
side, other = dist.new_group(backend="gloo"), dist.new_group(backend="gloo")
train(model, optimizer, 2)
if rank == 0:
    message = dist.irecv(torch.ones(1), 1, group=side)
    try:
        message.wait(timedelta(seconds=1.2))
    except RuntimeError:
        record("no message")
    with contextlib.suppress(RuntimeError):
        dist.monitored_barrier(other, timedelta(seconds=0.1))
train(model, optimizer, 2)
