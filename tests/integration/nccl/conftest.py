import textwrap

import pytest

from nbdist.launching import LaunchOptions, resolve
from tests.support import launch, write_script

PRELUDE = """\
import io, os, signal, sys, time
from datetime import timedelta
import torch
import torch.distributed as dist

rank = int(os.environ["RANK"])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
# Set here, so that the ranks still start warm. torch's watchdog would wait a minute to end one.
os.environ["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "250"
os.environ.update(argument.split("=") for argument in sys.argv[1:])

def connect(**options):
    '''NCCL blocks its caller in a group's first collective, and only queues the later ones.'''
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", **options)
    ones = torch.ones(1, device=device)
    dist.all_reduce(ones)
    torch.cuda.synchronize()
    return ones

def train(steps):
    global model, optimizer
    if "model" not in globals():
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4).to(device))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(torch.rand(2, 4, device=device) + rank).square().mean()
        loss.backward()
        optimizer.step()
        loss.item()

"""


@pytest.fixture(scope="package")
def warm_cluster(tmp_path_factory):
    script = write_script(tmp_path_factory.mktemp("first"), PRELUDE + "connect(); train(1)")
    with launch(script, nproc=1, device="cuda") as cluster:
        cluster.resume()
        yield cluster


@pytest.fixture
def run(warm_cluster, tmp_path):
    """Run PRELUDE and some source on GPUs, until it ends or cannot go on by itself."""

    def run(source, *, switches=(), nproc=2, wait=True, **options):
        script = write_script(tmp_path, PRELUDE + textwrap.dedent(source))
        options = LaunchOptions(nproc=nproc, device="cuda", warm=True, **options)
        warm_cluster.restart(spec=resolve([str(script), *switches], options))
        warm_cluster.resume(wait=False)
        assert not wait or warm_cluster.wait(60), warm_cluster.why().summary
        return warm_cluster

    yield run
    warm_cluster.release()
