import copy
from concurrent.futures import ThreadPoolExecutor

from job import (
    batch,
    record,
    replica,
    train,
)

model, optimizer = replica()
train(model, optimizer, 1)
with ThreadPoolExecutor(1) as pool:
    for _ in range(3):
        snapshot = copy.deepcopy(model.module).requires_grad_(False)
        evaluation = pool.submit(snapshot, batch())
        train(model, optimizer, 2)
        record(evaluation.result())
