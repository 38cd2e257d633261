"""The script that the tests of bisection search over. Its peak is flat at small batches."""

import argparse
import os
import re
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=int(os.environ.get("BATCH", 1)))
parser.add_argument("--wrap", choices=["ddp", "fsdp"], default="ddp")
parser.add_argument("--unused", type=int)
parser.add_argument("--bug-above", type=int, default=10**9)
parser.add_argument("--stall-above", type=int, default=10**9)
parser.add_argument("--output-dir")
parser.add_argument("--save")
parser.add_argument("--in-folder", help="that has a config, which the command does not name")
args = parser.parse_args()
if args.in_folder:
    config = Path(args.in_folder, "config").read_text()
    args.batch_size = int(re.search(r"\d+", config)[0])

on_gpu = torch.cuda.is_available()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
if on_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpu else "gloo")
torch.manual_seed(0)
blocks = [nn.Sequential(nn.Linear(256, 256), nn.Dropout(0.1), nn.GELU()) for _ in range(4)]
model = nn.Sequential(*blocks, nn.BatchNorm1d(64)).to(device)
if args.wrap == "fsdp":
    for part in (*blocks, model):
        fully_shard(part)
else:
    model = DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
torch.manual_seed(dist.get_rank())


def train_step(batch_size):
    loss = model(torch.randn(batch_size, 64, 256, device=device)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
    return loss.item()


if args.output_dir:
    Path(args.output_dir, "log.txt").write_text("started")
if args.save and dist.get_rank() == 0:
    torch.save({"step": 0}, args.save + ".tmp")
    os.replace(args.save + ".tmp", args.save)  # noqa: PTH105
    assert torch.load(args.save) == {"step": 0}
if args.batch_size > args.bug_above:
    raise ValueError("a bug of the script's own")
while args.batch_size > args.stall_above:
    os.read(os.pipe()[0], 1)

losses = [train_step(args.batch_size)]
if on_gpu:  # or it is by chance that NCCL still holds DDP's first buckets when it makes new ones
    with suppress(RuntimeError):  # the new backend has no such call
        dist.group.WORLD._wait_for_pending_works()
losses += [train_step(args.batch_size) for _ in range(3)]
