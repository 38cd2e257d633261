import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable
from job import (
    batch,
    record,
    replica,
    train,
)


def contrastive(model):
    features = torch.cat(differentiable.all_gather(model(batch())))
    record(functional.all_reduce(features.detach().sum(), "sum", dist.group.WORLD) + 0)
    return (features @ features.T).logsumexp(1).mean()


train(*replica(), 4, contrastive)
