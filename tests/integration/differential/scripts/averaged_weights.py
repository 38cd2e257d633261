import torch
from job import (
    loss_of,
    rank,
    record,
    replica,
    train,
)
from torch.optim import swa_utils

model, optimizer = replica()
ema = swa_utils.AveragedModel(model.module, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))
schedule = swa_utils.SWALR(optimizer, 0.005)
for _ in range(12):
    train(model, optimizer, 1, lambda model: loss_of(model) + loss_of(ema).detach())
    schedule.step()
    if rank == 0:
        ema.update_parameters(model.module)
        with torch.inference_mode():
            record(loss_of(ema))
