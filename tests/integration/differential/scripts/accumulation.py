from job import loss_of, replica, train

model, optimizer = replica(gradient_as_bucket_view=True)
for _ in range(4):
    with model.no_sync():
        for _ in range(3):
            loss_of(model).backward()
    train(model, optimizer, 1)
