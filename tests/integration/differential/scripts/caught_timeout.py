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
side = dist.new_group(backend="gloo")
# Only now, so that making the group cannot time out on a busy machine.
dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1.5), side)
if rank == 0:
    try:
        dist.all_reduce(torch.ones(1), group=side)
    except RuntimeError as error:
        record("Timed out" in str(error))
train(model, optimizer)
