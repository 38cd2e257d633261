import torch
import torch.distributed as dist
from job import (
    adam,
    device,
    out,
    train,
    world,
)
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

mesh = dist.device_mesh.init_device_mesh(device.type, (world,))
with torch.device("meta"):
    model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 4))
for part in (*model, model):
    dist.fsdp.fully_shard(part, mesh=mesh)
for parameter in model.to_empty(device=device).parameters():
    nn.init.constant_(parameter, 0.1)
optimizer = adam(model)
weights, moments = get_state_dict(model, optimizer)  # which takes a step at a rate of 0
train(model, optimizer, 3)
state = {"weights": weights, "moments": moments}
dist.checkpoint.save(state, checkpoint_id=out / "varies")
dist.checkpoint.load(state, checkpoint_id=out / "varies")
set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
train(model, optimizer, 3)
