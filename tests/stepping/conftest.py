import contextlib
import functools
import textwrap

import pytest

from tests.support import CHOOSE_DEVICE, launch, relaunch, write_script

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
    """One cluster for each device, launched when a test first needs it."""
    script = write_script(tmp_path_factory.mktemp("first"), PRELUDE + TRAINING)
    with contextlib.ExitStack() as clusters:

        @functools.cache
        def cluster_on(device):
            cluster = clusters.enter_context(launch(script, 1, device=device))
            cluster.resume()
            return cluster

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
