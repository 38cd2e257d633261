import torch.distributed as dist
from job import (
    replica,
    train,
)
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as hooks
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

model, local = replica()
alone, _ = dist.new_subgroups(1)
model.register_comm_hook(hooks.PostLocalSGDState(None, alone, 3), hooks.post_localSGD_hook)
train(model, dist.optim.PostLocalSGDOptimizer(local, PeriodicModelAverager(8, warmup_steps=3)), 20)
