import gc
import weakref

from job import record, replica, train

for _ in range(2):
    model, optimizer = replica()
    train(model, optimizer, 3)
    parts = [weakref.ref(part) for part in (model, optimizer, model.module[0].weight)]
    del model, optimizer
    gc.collect()
    record([part() is None for part in parts])
