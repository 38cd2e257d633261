import torch
from job import (
    replica,
    train,
)
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

model, optimizer = replica()
for _ in range(3):
    with FakeTensorMode():
        twin = nn.Linear(2**16, 2**16)
        for _ in range(4):
            twin(torch.ones(2, 2**16)).sum().backward()
            torch.optim.SGD(twin.parameters(), lr=0.1).step()
    train(model, optimizer, 4)
