import copy

from job import (
    replica,
    train,
)

model, optimizer = replica()
start = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
for rate in (1e-3, 1e-2, 1e-1):
    optimizer.param_groups[0]["lr"] = rate
    train(model, optimizer, 2)
    model.load_state_dict(start[0])
    optimizer.load_state_dict(start[1])
train(model, optimizer)
