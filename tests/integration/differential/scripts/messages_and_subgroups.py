import torch.distributed as dist
from job import (
    batch,
    rank,
    record,
    replica,
    train,
    world,
)

model, optimizer = replica()
own, _ = dist.new_subgroups(1)
on_cpu = dist.new_group(backend="gloo")
for step in range(4):
    train(model, optimizer, 1)
    sent, received = batch(), batch()
    ring = [dist.P2POp(dist.isend, sent, 1 - rank), dist.P2POp(dist.irecv, received, 1 - rank)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    for _ in range(1 + rank):
        dist.all_reduce(received, group=own)
    names = [None] * world
    dist.all_gather_object(names, "x" * step * rank)
    dist.monitored_barrier(on_cpu)
    record(received.sum(), names)
