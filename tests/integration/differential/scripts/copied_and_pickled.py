import copy
import pickle

import torch
from job import (
    loss_of,
    out,
    rank,
    record,
    replica,
    train,
)

model, optimizer = replica()
for step in range(3):
    net, own_optimizer = pickle.loads(pickle.dumps((model.module, optimizer)))
    record(sorted(vars(net)), sorted(vars(own_optimizer)), loss_of(copy.deepcopy(model.module)))
    train(model, optimizer, 1)
    torch.save(model.module, out / f"whole{rank}-{step}.pt")
    torch.save(optimizer.state_dict(), out / f"optimizer{rank}-{step}.pt")
