from job import batch, device, record, replica, train
from torch import nn


class Gated(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


net = Gated(8, 4).to(device)
net.compile(backend="eager", fullgraph=True)
record(net(batch()))
train(*replica(net))
