from collections import Counter

import torch
from job import (
    record,
    replica,
    train,
)
from torch.utils._python_dispatch import TorchDispatchMode

calls = Counter()


class Operators(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        calls[str(function)] += 1
        return function(*args, **(kwargs or {}))


model, optimizer = replica()
with Operators(), torch.autograd.set_detect_anomaly(True, check_nan=False):
    train(model, optimizer)
record(sorted(calls.items()))
