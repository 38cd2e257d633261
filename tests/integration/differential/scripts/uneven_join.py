from job import rank, record, replica, train

model, optimizer = replica()
for epoch in range(4):
    with model.join():
        train(model, optimizer, 2 * ((rank + epoch) % 2) + epoch % 3)
record(model.module[2].bias)
