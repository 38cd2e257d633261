import torch
from job import (
    batch,
    device,
    record,
    replica,
    train,
)
from torch import nn


class Block(nn.Linear):
    def __call__(self, x):  # as transformers' layers do
        return super().__call__(x).tanh()


torch._dynamo.config.error_on_recompile = True
net = nn.Sequential(Block(8, 8), Block(8, 4)).to(device)
predict = torch.compile(lambda x: net(x).sum(), backend="eager", fullgraph=True)
record(predict(batch()), predict(batch()))
model, optimizer = replica(torch.compile(net, backend="aot_eager", fullgraph=True))
for _ in range(12):
    train(model, optimizer, 1)
    record(predict(batch()))
