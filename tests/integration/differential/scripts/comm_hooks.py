from job import replica, train
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

model, optimizer = replica()
model.register_comm_hook(None, default_hooks.fp16_compress_hook)
train(model, optimizer, 3)
model, optimizer = replica()
state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
train(model, optimizer)
