"""Small training scripts, put together from one skeleton."""

import textwrap

from tests.support import CHOOSE_DEVICE, rerun, write_script

SKELETON = """\
import contextlib, copy, os
import torch, torch.distributed as dist, torch.nn.functional as F
import torch._dynamo, torch.distributed.fsdp, torch.distributed.optim, torch.distributed.pipelining
import torch.distributed.tensor.parallel
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
{choose_device}{init}
torch.manual_seed(0)
{model}
net.to(device)
{wrap}
{optimizer}
generator = torch.Generator().manual_seed(rank)
{data}
{before}
for step, (x, y) in enumerate(batches):
    x, y = x.to(device), y.to(device)
    {prepare}
    {forward}
    {backward}
    {update}
    {after}
{end}
"""

PARTS = {
    "init": "dist.init_process_group(backend)",
    "model": "net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))",
    "wrap": "model = DDP(net)",
    "optimizer": "optimizer = torch.optim.SGD(model.parameters(), lr=0.05)",
    "data": "batches = [b.split(8, 1) for b in torch.randn({steps}, 6, 12, generator=generator)]",
    "before": "",
    "prepare": "optimizer.zero_grad()",
    "forward": "loss = F.mse_loss(model(x), y)",
    "backward": "loss.backward()",
    "update": "optimizer.step()",
    "after": "",
    "end": "",
}
IN_LOOP = ("prepare", "forward", "backward", "update", "after")

BARE = "model = net"
AVERAGE = """
    for p in model.parameters():
        dist.all_reduce(p.grad)
        p.grad /= world
"""
BY_HAND = """
    for p in model.parameters():
        p.data -= 0.05 * p.grad
        p.grad = None
"""
FSDP1 = "model = dist.fsdp.FullyShardedDataParallel(net, device_id=device)"
FSDP2 = "dist.fsdp.fully_shard(net[0]); model = dist.fsdp.fully_shard(net)"


def lines(*pieces):
    return "\n".join(textwrap.dedent(piece).strip("\n") for piece in pieces)


def script(steps=4, **parts):
    filled = {}
    for name, text in {**PARTS, **parts}.items():
        text = lines(text).replace("{steps}", str(steps))
        filled[name] = text.replace("\n", "\n    ") if name in IN_LOOP else text
    return SKELETON.format(choose_device=CHOOSE_DEVICE, **filled)


def verdict_on(cluster, folder, source, nproc=2):
    path = write_script(folder, source)
    verdict = rerun(cluster, path, nproc=nproc)
    assert not [
        notice for notice in cluster.state.notices if "switched off" in notice or "bug" in notice
    ]
    return path, verdict
