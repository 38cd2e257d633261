import torch.distributed as dist
from job import (
    backend,
    out,
    rank,
    replica,
    train,
    world,
)

train(*replica(), 3)
dist.barrier()
dist.destroy_process_group()
dist.init_process_group(backend, f"file://{out}.store", rank=rank, world_size=world)
train(*replica())
dist.barrier()
