import textwrap

import pytest

from tests.support import CHOOSE_DEVICE, relaunch, shared_clusters, write_script

PRELUDE = f"""\
import os, sys, time
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
import nbdist
rank = int(os.environ["RANK"])
{CHOOSE_DEVICE}"""

TRAINING = """
def main():
    dist.init_process_group(backend)
    torch.manual_seed(0)
    bare = nn.Linear(4, 2).to(device)
    model = DDP(
        bare,
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scale = 1.0
    for step in range(int(sys.argv[1])):
        loss = model(torch.full((3, 4), rank + step / 1000, device=device)).tanh().sum() * scale
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print("scale", scale)

main()
"""


@pytest.fixture(scope="package")
def cluster_on(tmp_path_factory):
    script = write_script(tmp_path_factory.mktemp("first"), PRELUDE + TRAINING)
    with shared_clusters(script, 1) as cluster_on:
        yield cluster_on


@pytest.fixture
def shared_cluster(cluster_on, device):
    return cluster_on(device)


@pytest.fixture
def start(shared_cluster, tmp_path):
    """Start PRELUDE and some source on warm ranks of either device, held before the first line."""

    def start(source, *args, nproc=2, **options):
        script = write_script(tmp_path, PRELUDE + textwrap.dedent(source))
        relaunch(shared_cluster, script, *args, nproc=nproc, **options)
        return shared_cluster

    return start
