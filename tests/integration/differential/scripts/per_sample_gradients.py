from job import batch, record, replica, train
from torch.func import functional_call, grad, jacrev, vmap

model, optimizer = replica()
weights = {name: weight.detach() for name, weight in model.module.named_parameters()}


def loss_on(weights, sample):
    return functional_call(model.module, weights, (sample,)).square().sum()


for _ in range(3):
    gradients = vmap(grad(loss_on), in_dims=(None, 0))(weights, batch())
    record(gradients["2.bias"], jacrev(model.module)(batch()[0]))
    train(model, optimizer, 1)
