"""Tensor parallel (2 ranks), pipelines (2 ranks each), or FSDP2 over tensor parallel (4)."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

parser = argparse.ArgumentParser()
parser.add_argument("mode", choices=["tp", "pp", "2d"])
parser.add_argument(
    "--fault",
    default="none",
    choices=[
        *("none", "log", "own-data", "same-data", "microbatches", "crash", "split-batch"),
        *("own-seed", "unaveraged"),
    ],
)
args = parser.parse_args()
device, backend = torch.device("cpu"), "gloo"
if torch.cuda.is_available():
    device, backend = torch.device("cuda", int(os.environ["LOCAL_RANK"])), "nccl"
    torch.cuda.set_device(device)
dist.init_process_group(backend)
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(rank if args.fault == "own-seed" else 0)
model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8)).to(device)
if args.mode == "pp":
    microbatches = 2 if args.fault == "microbatches" and rank == 1 else 4
    mesh = init_device_mesh(device.type, (world // 2, 2), mesh_dim_names=("dp", "pp"))
    stage = PipelineStage(model, rank % 2, 2, device, group=mesh["pp"].get_group())
    schedule = Schedule1F1B(stage, microbatches, loss_fn=nn.functional.mse_loss)
    seed = rank // 2
else:
    mesh = init_device_mesh(device.type, (world // 2, 2), mesh_dim_names=("dp", "tp"))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    if args.fault == "split-batch":  # no fault: this plan gathers the ranks' own batches
        plan = {
            "0": ColwiseParallel(input_layouts=Shard(0)),
            "2": RowwiseParallel(output_layouts=Shard(0)),
        }
    parallelize_module(model, mesh["tp"], plan)
    if args.mode == "tp" and args.fault in ("none", "own-seed"):
        model = nn.Sequential(nn.Linear(8, 8).to(device), model)  # a layer that is not split
    if args.mode == "2d":
        fully_shard(model, mesh=mesh["dp"])
    # Ranks of one tp group must share a batch, and ranks of one dp group must not.
    seed = {"own-data": rank, "split-batch": rank, "same-data": 0}.get(
        args.fault, mesh["dp"].get_local_rank()
    )
foreach = False if args.mode == "tp" else None  # it refuses plain tensors beside DTensors
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=foreach)
torch.manual_seed(seed)
for step in range(12):
    inputs = torch.randn(8, 8).to(device)
    if args.fault == "crash" and rank == 0 and step == 3:
        inputs = inputs[:, :7]
    optimizer.zero_grad()
    if args.mode != "pp":
        loss = nn.functional.mse_loss(model(inputs), inputs)
        loss.backward()
    elif rank % 2 == 0:
        schedule.step(inputs)  # <- here
    else:
        schedule.step(target=inputs)
    if args.mode == "pp" and world > 2 and args.fault != "unaveraged":
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad, group=mesh["dp"].get_group())
    optimizer.step()
    if args.fault == "log" and rank == 0 and step == 3:
        print(model[0].weight.full_tensor().norm())  # a collective in disguise
dist.destroy_process_group()
