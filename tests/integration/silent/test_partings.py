"""Hangs inside a framework's collectives, traced to the line at which the ranks' paths parted."""

import textwrap
from typing import NamedTuple

import pytest

from tests.integration.silent.scripts import SKELETON
from tests.support import (
    CHOOSE_DEVICE,
    cases_on_devices,
    cpu_only,
    marked_line,
    rerun,
    write_script,
)

IMPORTS = SKELETON.partition("\n\n")[0]  # those of this package's warm ranks
HEAD = f"""\
{IMPORTS}
FSDP, fully_shard = dist.fsdp.FullyShardedDataParallel, dist.fsdp.fully_shard
{CHOOSE_DEVICE}
dist.init_process_group(backend)
rank = dist.get_rank()
torch.manual_seed(0)
rows = torch.randn(24, 8)
loader = DataLoader(rows[rank::2], 4)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.extra, self.last = (nn.Linear(8, 8) for _ in range(3))
    def forward(self, x, wanted=True, weight=1):
        x = self.first(x.to(device))
        if wanted:  # <- branch
            x = x + weight * self.extra(x)
        return self.last(x).square().mean()

def shard(version):
    net = Net().to(device)
    if version == 1:
        policy = dist.fsdp.wrap.ModuleWrapPolicy([nn.Linear])
        return FSDP(net, device_id=device, auto_wrap_policy=policy)
    for module in [*net.children(), net]:
        fully_shard(module)
    return net

def train(loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

def on_any_rank(flag):
    flags = torch.tensor(float(flag), device=device)
    dist.all_reduce(flags)  # <- helper
    return flags.item() > 0
"""
SHARDED = "model = shard({})\noptimizer = torch.optim.SGD(model.parameters(), 0.01)\n"
FSDP1, FSDP2 = SHARDED.format(1), SHARDED.format(2)
PIPELINE = """
module = nn.Linear(8, 8).to(device)
stage = dist.pipelining.PipelineStage(module, rank, 2, device)
schedule = dist.pipelining.ScheduleGPipe(stage, 2, loss_fn=F.mse_loss)
"""


class Fault(NamedTuple):
    """`{}` in the source is the broken text, and then the text with the first fix applied."""

    setup: str
    source: str
    broken: str
    fixed: str
    ranks: list[int]
    said: str
    advice: str
    marker: str = "# <- here"


FAULTS = {
    "state_dict on one rank": Fault(
        FSDP1,
        """
        def save():
            return model.state_dict()
        for epoch in range(2):
            for x in loader:
                train(model(x))
            if {}:  # <- here
                save()
        """,
        *("rank == 0", "True", [0], "only rank 0 goes on to `state_dict()`"),
        "Every rank must call `state_dict`",
    ),
    "a save that each rank decides on": Fault(
        FSDP2,
        """
        for x in loader:
            train(model(x))
        improved = [False, True][rank]
        if {}:  # <- here
            whole = [p.full_tensor() for p in model.parameters()]
        dist.barrier()
        """,
        *("improved", "on_any_rank(improved)", [1], "`full_tensor()`", "all ranks or none"),
    ),
    "generation ends early on one rank": Fault(
        FSDP2,
        """
        @torch.no_grad()
        def generate(length):
            for made in range(8):
                model(rows[:1])
                if {}:  # <- here
                    break
        generate([5, 2][rank])
        for x in loader:
            train(model(x))
        """,
        *("made >= length", "not on_any_rank(made < length)", [1]),
        *("rank 1 leaves the loop", "synced_gpus"),
    ),
    "a module that one rank skips": Fault(
        FSDP2,
        """
        for x, wanted in zip(loader, [True, rank == 0, True]):
            train(model(x, {}))
        """,
        *(
            "wanted",
            "True, float(wanted)",
            [1],
            "the forward of `extra`",
            "multiply its output by 0",
        ),
        marker="# <- branch",
    ),
    "an early stop decided per rank": Fault(
        FSDP1,
        """
        for epoch in range(3):
            for x in loader:
                train(model(x))
            stalled = (epoch, rank) == (1, 0)
            if {}:  # <- here
                break
        """,
        *("stalled", "on_any_rank(stalled)", [0], "rank 0 leaves the loop", "Stop early on all"),
    ),
    "a batch that one rank skips": Fault(
        FSDP2,
        """
        for x in loader:
            empty = x.equal(rows[1::2][4:8])
            if {}:  # <- here
                continue
            train(model(x))
        dist.barrier()
        """,
        *("empty", "on_any_rank(empty)", [1], "rank 1 skips the rest", "on all ranks or on none"),
    ),
    "uneven data, beside a break that is not to blame": Fault(
        FSDP2,
        """
        loader = DataLoader(rows[rank::2][: {}], 4)
        for x in loader:  # <- here
            loss = model(x)
            train(loss)
            if loss.item() > 1e9:
                break
        dist.barrier()
        """,
        *("12 - 4 * rank", "8", [1], "DataLoader of rank 1 has run out", "same number of steps"),
    ),
    "a helper's call pairs with the next step's": Fault(
        "",
        """
        for step in range(4):
            on_any_rank(False)
            if step == 1 and {}:  # <- here
                on_any_rank(True)
        dist.barrier()
        """,
        *("rank == 0", "True", [0], "only rank 0 goes on to the all_reduce", "out of its `if`"),
    ),
    "a pipeline's last stage stops early": Fault(
        PIPELINE,
        """
        for step, x in enumerate(DataLoader(rows, 8)):
            if rank == 0:
                schedule.step(x.to(device))
            else:
                schedule.step(target=x.to(device))
            converged = (step, rank) == (1, 1)
            if {}:  # <- here
                break
        dist.barrier()
        """,
        *("converged", "on_any_rank(converged)", [1], "rank 1 leaves the", "Stop early on all"),
    ),
    "a pipeline's short last batch": Fault(
        PIPELINE,
        """
        for x in DataLoader(rows[:20], 8, drop_last={}):  # <- here
            schedule.step(target=x.to(device)) if rank else schedule.step(x.to(device))
        """,
        *("False", "True", [0], "4 rows instead of 8", "drop_last=True"),
    ),
}
ON_GPUS = ["state_dict on one rank", "generation ends early on one rank"]


@pytest.fixture
def run(cluster, tmp_path):
    def run(setup, source):
        path = write_script(tmp_path, HEAD + setup + textwrap.dedent(source))
        return path, rerun(cluster, path)

    return run


@pytest.mark.parametrize(("device", "name"), cases_on_devices(FAULTS, core=ON_GPUS))
def test_the_line_is_named_and_its_fix_works(run, name):
    fault = FAULTS[name]
    path, verdict = run(fault.setup, fault.source.format(fault.broken))
    assert (verdict.cause, verdict.ranks) == ("collective-mismatch", fault.ranks), verdict
    assert verdict.location.line == marked_line(path, fault.marker), verdict
    assert fault.said in verdict.summary
    assert fault.advice in verdict.fixes[0]
    assert verdict.confidence == "proven", verdict
    _, verdict = run(fault.setup, fault.source.format(fault.fixed))
    assert verdict.outcome == "ok", verdict


@cpu_only
def test_each_rank_waits_at_its_own_call_of_a_helper(run):
    source = """
        groups = [dist.new_group(), dist.new_group()]
        def wait(group):
            dist.barrier(group)
        if rank == 0:
            wait(groups[0])  # <- zero
        wait(groups[1])  # <- one
    """
    path, verdict = run("", source)
    for rank, marker in enumerate(["# <- zero", "# <- one"]):
        (waits,) = [line for line in verdict.evidence if line.startswith(f"Rank {rank} waits")]
        assert f"called from train.py:{marked_line(path, marker)})" in waits


@cpu_only
def test_a_reason_that_is_not_seen_is_not_given_as_proven(run):
    source = """
        steps = [lambda: train(model(rows)), lambda: dist.barrier()]
        steps[rank]()
    """
    _, verdict = run(FSDP2, source)
    assert (verdict.cause, verdict.confidence) == ("collective-mismatch", "likely"), verdict
    assert "did not see why" in verdict.evidence[-1]
    assert "drop_last" not in " ".join(verdict.fixes)
