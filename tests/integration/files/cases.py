"""Small scripts with a fault that their verdict's first fix cures."""

import textwrap
from dataclasses import dataclass

from tests.integration.silent.scripts import verdict_on
from tests.support import CHOOSE_DEVICE, marked_line

START = f"""\
import contextlib, fcntl, glob, io, json, logging, os, pathlib, pickle, shutil, time
import filelock, safetensors.torch, torch, torch._dynamo, torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import pipelining
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

{CHOOSE_DEVICE}dist.init_process_group(backend)
rank, world = dist.get_rank(), dist.get_world_size()
out = pathlib.Path(__file__).parent
path = out / "model.pt"
FULL = states.StateDictOptions(full_state_dict=True)
torch.manual_seed(0)

def build():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))

def train(model):
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad])
    for x in torch.randn(2, 6, 8, generator=torch.Generator().manual_seed(rank)):
        optimizer.zero_grad()
        model(x.to(device)).square().mean().backward()
        optimizer.step()
    return optimizer

def take_turn(turn):
    # Decides which rank wins a race, through the store and out of nbdist's sight.
    store = dist.distributed_c10d._get_default_store()
    while store.add("turn", 0) < turn:
        time.sleep(0.001)

def end_turn():
    dist.distributed_c10d._get_default_store().add("turn", 1)

"""


def script(body):
    return START + textwrap.dedent(body)


@dataclass
class Fault:
    body: str  # marks the faulty line
    advice: str  # a phrase of the first fix
    cure: tuple[str, str]  # the text that following it replaces, and with what
    ranks: tuple[int, ...] = (0, 1)
    outcome: str = "suspect"
    nproc: int = 2


def run(cluster, folder, body, nproc=2):
    folder.mkdir(exist_ok=True)
    return verdict_on(cluster, folder, script(body), nproc)


def check_fault_and_fix(cluster, folder, fault, cause):
    path, verdict = run(cluster, folder / "broken", fault.body, fault.nproc)
    found = (verdict.outcome, verdict.cause, tuple(sorted(verdict.ranks)))
    assert found == (fault.outcome, cause, fault.ranks), verdict
    assert (verdict.location.file, verdict.location.line) == (str(path), marked_line(path)), verdict
    assert fault.advice in verdict.fixes[0]
    assert fault.cure[0] in fault.body
    _, verdict = run(cluster, folder / "cured", fault.body.replace(*fault.cure), fault.nproc)
    assert verdict.outcome == "ok", verdict
