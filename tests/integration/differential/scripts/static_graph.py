from job import (
    device,
    replica,
    train,
)
from torch import nn


class Shared(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.used(self.used(x))


train(*replica(Shared().to(device), static_graph=True), 4)
train(*replica(Shared().to(device), find_unused_parameters=True))
