"""Jobs that hang, and look-alikes that work. `torchrun jobs.py NAME FOLDER` runs one.

`python jobs.py` forks one for each line of its input, which saves importing torch for each.
A rank writes its pid to FOLDER once it is near its fault, and a flight-recorder dump on SIGUSR1.
"""

import itertools
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

from tests import gloo_threads

device = torch.device("cpu")


class Rows(Dataset):
    def __init__(self, count, stuck_at=None, pace=0):
        self.count, self.stuck_at, self.pace = count, stuck_at, pace

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if index == self.stuck_at:
            threading.Event().wait()  # <- stuck_worker
        time.sleep(self.pace)
        return torch.ones(4)


def train(model, batch=None):
    loss = model(torch.ones(2, 4, device=device) if batch is None else batch.to(device)).sum()
    loss.backward()
    return loss.item()


def total(value):
    value = torch.tensor([value], device=device)
    dist.all_reduce(value)
    return value.item()


def evaluate():
    scores = [torch.ones(3, device=device) for _ in range(dist.get_world_size())]
    dist.all_gather(scores, torch.ones(3, device=device))
    return sum(scores).sum().item()


# Jobs that hang


def extra_barrier(rank, model):
    for step in range(9):
        loss = model(torch.ones(2, 4, device=device)).sum()
        if rank == 1 and step == 3:
            dist.barrier()  # <- extra_barrier
        loss.backward()
        if rank == 0:
            print(loss.item())
        torch.ones(1, device=device).item()


def other_collective(rank, model):
    value, api_key = torch.ones(4, device=device), f"hf_{str(rank + 5) * 34}"
    for step in range(9):
        odd = rank == 1 and step == 3
        if odd:
            dist.broadcast(value, 0)  # <- other_collective
            value.sum().item()
        dist.all_reduce(value)
        value.sum().item()
    return api_key


def skipped_step(rank, model):
    for step in range(9):
        if rank == 1 and step == 3:  # <- skipped_step
            continue
        train(model)
    dist.barrier()


def uneven_batches(rank, model):
    for batch in DataLoader(Rows(6 if rank == 1 else 8), 2):
        train(model, batch)
    dist.barrier()  # <- uneven_batches


def evaluation_on_rank_0(rank, model):
    for step in range(9):
        train(model)
        if rank == 0 and step == 3:  # <- evaluation_on_rank_0
            evaluate()


def sharded_save_on_rank_0(rank, model):
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = FullyShardedDataParallel(nn.Linear(4, 4), device_id=device)
    train(model)
    if rank == 0:  # <- sharded_save_on_rank_0
        model.state_dict()
    dist.barrier()


def held_lock(rank, model):
    lock = threading.Lock()
    for step in range(9):
        if rank == 1 and step >= 3:
            lock.acquire()  # <- held_lock
        train(model)


def long_sleep(rank, model):
    if rank == 0:
        time.sleep(3600)  # <- long_sleep
    total(1.0)


def polling(rank, model):
    while rank == 1 and not Path(os.environ["FOLDER"], "go").exists():
        time.sleep(0.2)  # <- polling
    train(model)
    dist.destroy_process_group()


def stuck_worker(rank, model):
    for batch in DataLoader(Rows(16, stuck_at=5 if rank == 1 else None), 2, num_workers=1):
        train(model, batch)


def both_receive(rank, model):
    dist.recv(torch.ones(4, device=device), 1 - rank)  # <- both_receive


def early_exit(rank, model):
    if rank == 1:  # <- early_exit
        threading.Thread(target=threading.Event().wait).start()  # so gloo keeps its connections
        return
    total(1.0)


# Jobs that work


def fast_loop(rank, model):
    value = torch.ones(4, device=device)
    while True:
        dist.all_reduce(value)
        value.sum().item()
        time.sleep(0.01 * rank)


def slow_step(rank, model):
    while True:
        time.sleep(45 * rank)
        train(model)


def slow_gpu(rank, model):
    value = torch.ones(1024, 1024, device=device)
    while True:
        for _ in range(500 * rank):
            value = value @ value / 1024
        total(value[0, 0].item())


def slow_loading(rank, model):
    for batch in DataLoader(Rows(10**6, pace=0.2 * rank), 10**4, num_workers=1):
        train(model, batch)


def slow_save(rank, model):
    if rank == 0:
        for _ in itertools.count():
            torch.save(torch.ones(2**16), Path(os.environ["FOLDER"], "weights"))
            threading.Event().wait(0.1)
    dist.barrier()


def compiling(rank, model):
    if rank == 0:
        sum(itertools.repeat(0))  # one native call, which never changes the stack
    dist.barrier()


def dump_on_signal(path):
    signal.sigwait([signal.SIGUSR1])
    recorder = torch._C._distributed_c10d
    name, options = "_dump_fr_trace", {}
    if device.type == "cuda" and b'"entries"' in recorder._dump_nccl_trace_json():
        name = "_dump_nccl_trace"
    elif device.type == "cuda":
        options = {"backend": "nccl2"}
    path.with_suffix(".json").write_bytes(getattr(recorder, f"{name}_json")(**options))
    path.write_bytes(getattr(recorder, name)(**options))
    path.with_name(f"dumped{path.name[-1]}").touch()


def run(rank, name, folder, size, init_method):
    global device
    os.environ["FOLDER"] = folder
    if torch.cuda.is_available():
        device = torch.device("cuda", rank)
        torch.cuda.set_device(device)
    threading.Thread(
        target=dump_on_signal, args=[Path(folder, f"trace_{rank}")], daemon=True
    ).start()
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, init_method, rank=rank, world_size=size)
    model = DistributedDataParallel(nn.Linear(4, 4).to(device))
    train(model)
    train(model)
    Path(folder, f"pid{rank}").write_text(f"{os.getpid()}\n")
    globals()[name](rank, model)


def serve():
    for line in sys.stdin:
        name, folder, size = line.split()
        if os.fork() == 0:
            arguments = (name, folder, int(size), f"file://{folder}/store")
            mp.start_processes(run, arguments, int(size), start_method="fork")
            os._exit(0)


if __name__ == "__main__":
    if "RANK" in os.environ:
        gloo_threads.wait_before_ending()
        if os.environ["RANK"] == "0" and "NCCL_RAS_ADDR" in os.environ:
            from tests.standins.ras import Ras

            Ras(int(os.environ["NCCL_RAS_ADDR"].rpartition(":")[2]), {os.getpid(): 1})
        run(int(os.environ["RANK"]), *sys.argv[1:], int(os.environ["WORLD_SIZE"]), "env://")
    else:
        serve()
