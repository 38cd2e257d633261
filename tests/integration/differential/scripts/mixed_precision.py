import torch
from job import (
    device,
    loss_of,
    record,
    replica,
)
from torch import nn

model, optimizer = replica()
scaler = torch.amp.GradScaler(device.type, init_scale=2.0**21)
for _ in range(12):
    with torch.autocast(device.type, torch.float16):
        loss = loss_of(model).float()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    record(loss, scaler.get_scale())
