import pytest

from tests.ports import free_port
from tests.support import CHOOSE_DEVICE, write_script

TRAIN = f"""\
import argparse, os, sys
import torch
import torch.distributed as dist

def parse():
    parser = argparse.ArgumentParser()
    parser.add_argument("--fault")
    parser.add_argument("--batch-size", type=int)
    return parser.parse_args()

def train(args, **place):
{"".join(f"    {line}" for line in CHOOSE_DEVICE.splitlines(keepends=True))}
    rank = place.get("rank") or int(os.environ.get("RANK", 0))
    if args.fault == "early" and rank == 1:
        raise KeyError("before the group")
    dist.init_process_group(backend, **place)
    weight = torch.nn.Parameter(torch.ones(2**14, device=device))
    # An optimizer takes seconds to import, and only a search needs one.
    optimizers = [torch.optim.SGD([weight], lr=0.1)] if args.batch_size else []
    for step in range(3):
        batch = torch.full((args.batch_size or 4, 2**14), rank + step + 1.0, device=device)
        (batch * weight).sum().backward()
        if (rank, step) == (1, 1) and args.fault == "crash":
            raise ValueError("bad row")  # <- here
        if (rank, step) == (1, 1) and args.fault == "skip":
            dist.barrier()
        dist.all_reduce(weight.grad)
        for optimizer in optimizers:
            optimizer.step()
        weight.grad = None
    weight.sum().item()  # which waits for the GPU
    print("trained on rank", rank)
    dist.destroy_process_group()

if __name__ == "__main__":
    train(parse())
"""

SHELL = """\
#!/usr/bin/env bash
set -uo pipefail
cd "$(dirname "$0")"
python -c "print('preparing')" | tee -a prepared.txt
export GREETING="from the script"
RANKS=2
torchrun --nproc_per_node "$RANKS" train.py "$@" 2>&1 | tee train.log
status=$?
echo "status $status"
exit $status
"""

SPAWN = """\
import os
import torch.multiprocessing as mp
from train import parse, train

def worker(rank, args):
    os.environ["LOCAL_RANK"] = str(rank)
    train(args, rank=rank, world_size=2, init_method=f"tcp://127.0.0.1:{os.environ['PORT']}")

if __name__ == "__main__":
    with open("parent.txt", "a") as log:
        print("started", file=log)
    mp.spawn(worker, args=(parse(),), nprocs=2)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working directory, with a training script and ways to start it."""
    for name, source in {"train.py": TRAIN, "train.sh": SHELL, "spawn.py": SPAWN}.items():
        write_script(tmp_path, source, name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PORT", str(free_port()))
    return tmp_path
