import subprocess
import textwrap

from tests.support import BIN, CHOOSE_DEVICE

TRAIN = f"""
    import os
    import sys
    import time

    import torch
    import torch.distributed as dist

{textwrap.indent(CHOOSE_DEVICE, "    ")}
    dist.init_process_group(backend)
    rank, fault = dist.get_rank(), os.environ.get("FAULT")
    torch.manual_seed(rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


    def train_step(step):
        batch = torch.randn(8, 4, device=device)
        wrong = rank == 1 and step == 8
        if wrong and fault == "hang":
            dist.barrier()
        if wrong and fault == "crash":
            batch = batch[:, :3]
        loss = (model(batch) - batch.sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()


    step = 0
    while step < 10 or fault == "endless":
        step += 1
        train_step(step)
        print("step", step)
        time.sleep(0.05 * (fault == "endless"))
"""

# It trains until there is a file `go`, and starts sooner, since it has no optimizer.
UNTIL_TOLD = f"""
    import os
    import pathlib
    import time

    import torch
    import torch.distributed as dist

{textwrap.indent(CHOOSE_DEVICE, "    ")}
    dist.init_process_group(backend)
    rank, told, count = dist.get_rank(), 0, 0
    while not told:
        flag = torch.tensor([float(os.path.exists("go"))], device=device)
        dist.all_reduce(flag)
        told, count = flag.item(), count + 1
        if count == 3:
            pathlib.Path(f"training{{rank}}").write_text(f"{{os.getpid()}} {{os.getppid()}}")
        print("noise", os.urandom(200).hex())
        time.sleep(0.02)
    if os.environ.get("FAULT") == "hang" and rank == 1:
        dist.barrier()
    if os.environ.get("FAULT") == "slow" and rank == 1:
        time.sleep(600)
    if os.environ.get("FAULT") == "crash" and rank == 1:
        raise ValueError("a bad batch")
    dist.all_reduce(flag)  # <- last
    flag.item()
    print(f"rank {{rank}} has saved its weights")
    dist.destroy_process_group()
"""


def start_run(folder, *words, before=(), env=None):
    """As in a batch job, whose log is `log`."""
    with (folder / "log").open("ab") as log:
        command = [*before, BIN / "nbdist", "run", *words]
        return subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, env=env)
