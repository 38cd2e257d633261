from job import DDP, loss_of, network, rank, record

model = DDP(network())
for _ in range(3):
    with model.join():
        for _ in range(1 + 3 * rank):
            record(loss := loss_of(model))
            loss.backward()
            for parameter in model.parameters():
                parameter.data -= 0.1 * parameter.grad
                parameter.grad = None
