"""Each fault is run for real, and then again with the fix that its verdict suggests."""

from dataclasses import dataclass

import pytest

from tests.integration.silent.scripts import (
    AVERAGE,
    BARE,
    BY_HAND,
    FSDP1,
    FSDP2,
    lines,
    script,
    verdict_on,
)
from tests.support import cases_on_devices, marked_line

HERE = "  # <- here"
STEP = "optimizer.step()" + HERE
BACKWARD = "loss.backward()" + HERE
SGD = "optimizer = torch.optim.SGD(net.parameters(), lr=0.05)"
LOADER = """
    data = TensorDataset(*torch.randn(48, 12).split(8, 1))
    batches = DataLoader(data, batch_size=6, {})  # <- here
"""
POISON = "optimizer.zero_grad()\nif (rank, step) == ({}, {}): x[0, 0] = float('nan')"

WRAPPER_CALLED = {"forward": "loss = F.mse_loss(model(x), y)"}
WRAPPED = {"wrap": "model = DDP(net)"}
STEPPED = {"update": "optimizer.step()"}
SHARDED_DATA = {"data": LOADER.format("sampler=DistributedSampler(data)")}
SKIPPED_TOGETHER = {
    "backward": """
        bad = loss.isnan().float(); dist.all_reduce(bad)
        if bad: continue
        loss.backward()
    """
}


@dataclass
class Fault:
    cause: str
    ranks: list[int]
    stage: str
    advice: str  # a phrase of the suggested fix
    broken: dict
    fixed: dict  # the parts that following it changes
    nproc: int = 2


def diverged(ranks, advice, broken, fixed, stage="optimizer_step", nproc=2):
    return Fault("replicas-diverged", ranks, stage, advice, broken, fixed, nproc)


def duplicate(advice, broken, fixed, ranks=(0, 1), nproc=2):
    return Fault("duplicate-data", list(ranks), "first_forward", advice, broken, fixed, nproc)


def detached(advice, broken, fixed, stage="optimizer_step"):
    return Fault("optimizer-detached", [0, 1], stage, advice, broken, fixed)


def alone(advice, broken, fixed, stage="optimizer_step"):
    return Fault("not-distributed", [0, 1], stage, advice, broken, fixed)


def non_finite(ranks, advice, broken, fixed, stage="training", nproc=2):
    return Fault("non-finite", ranks, stage, advice, {"backward": BACKWARD, **broken}, fixed, nproc)


FAULTS = {
    "bypassed wrapper": diverged(
        [0, 1],
        "call what DistributedDataParallel returned",
        {"forward": "loss = F.mse_loss(model.module(x), y)" + HERE},
        {"forward": "loss = F.mse_loss(model(x), y)"},
    ),
    "bypassed, in a single step": diverged(
        [0, 1],
        "call what",
        {"steps": 1, "forward": "loss = F.mse_loss(net(x), y)" + HERE},
        WRAPPER_CALLED,
    ),
    "bypassed, and updated by hand": diverged(
        [0, 1],
        "call what",
        {
            "steps": 1,
            "optimizer": "",
            "prepare": "",
            "forward": "loss = F.mse_loss(net(x), y)" + HERE,
            "update": BY_HAND,
        },
        WRAPPER_CALLED,
        stage="after_first_backward",
    ),
    "no_sync on every step": diverged(
        [0, 1],
        "outside no_sync()",
        {"forward": f"with model.no_sync():{HERE}\n    loss = F.mse_loss(model(x), y)"},
        {"forward": "loss = F.mse_loss(model(x), y)"},
    ),
    "a rate for each rank": diverged(
        [0, 1],
        "same settings",
        {"optimizer": SGD.replace("0.05", "0.05 * (rank + 1)") + HERE},
        {"optimizer": SGD},
    ),
    "one rank of three has its own rate": diverged(
        [2],
        "same settings",
        {"optimizer": SGD.replace("0.05", "0.1 if rank == 2 else 0.05") + HERE},
        {"optimizer": SGD},
        nproc=3,
    ),
    "the scheduler steps on one rank": diverged(
        [0],
        "step its scheduler on all",
        {
            "before": "scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)",
            "after": "if rank == 0:\n    scheduler.step()" + HERE,
        },
        {"after": "scheduler.step()"},
        stage="training",
    ),
    "an edit in place": diverged(
        [1],
        "same way on every rank",
        {"after": "if rank == 1 and step == 1:\n    net[0].weight.data[0, 0] += 1e-3" + HERE},
        {"after": "if step == 1:\n    net[0].weight.data[0, 0] += 1e-3"},
        stage="training",
    ),
    "a checkpoint loaded on one rank": diverged(
        [0],
        "before wrapping",
        {
            "before": "if rank == 0:\n    net[2].load_state_dict(nn.Linear(16, 4).state_dict())"
            + HERE
        },
        {
            "wrap": "if rank == 0: net[2].load_state_dict(nn.Linear(16, 4).state_dict())\n"
            "model = DDP(net)",
            "before": "",
        },
    ),
    "an optimizer's state loaded on one rank": diverged(
        [0],
        "optimizer.load_state_dict() on every rank",
        {
            "optimizer": """
                optimizer = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9)
                saved = optimizer.state_dict() | {"state": {1: {"momentum_buffer": torch.ones(16)}}}
            """,
            "before": "if rank == 0:\n    optimizer.load_state_dict(saved)" + HERE,
        },
        {"before": "optimizer.load_state_dict(saved)"},
    ),
    "one rank clips": diverged(
        [0],
        "Clip and scale",
        {
            "update": """
                if rank == 0:
                    nn.utils.clip_grad_norm_(net.parameters(), 0.01)  # <- here
                optimizer.step()
            """
        },
        {"update": "nn.utils.clip_grad_norm_(net.parameters(), 0.01); optimizer.step()"},
    ),
    "one rank skips a step": diverged(
        [1],
        "on every rank or on none",
        {"update": f"if (rank, step) != (1, 1):\n    {STEP}"},
        {"update": "if step != 1: optimizer.step()"},
        stage="training",
    ),
    "only one rank steps": diverged(
        [1], "on every rank", {"update": f"if rank == 0:\n    {STEP}"}, STEPPED
    ),
    "a layer added after wrapping": diverged(
        [0, 1],
        "before the model is wrapped",
        {"wrap": "model = DDP(net)\nnet.extra = nn.Linear(4, 4).to(device)" + HERE},
        {"wrap": "net.extra = nn.Linear(4, 4).to(device)\nmodel = DDP(net)"},
    ),
    "a second model is not wrapped": diverged(
        [0, 1],
        "or wrap its own",
        {
            "optimizer": lines(SGD, "critic = nn.Linear(4, 1).to(device)" + HERE),
            "before": "first = torch.optim.SGD(critic.parameters())",
            "prepare": "critic(y).sum().backward(); first.step(); optimizer.zero_grad()",
        },
        {"before": "critic = DDP(critic); first = torch.optim.SGD(critic.parameters())"},
    ),
    "a layer unfrozen after wrapping": diverged(
        [0, 1],
        "unfreeze 0.weight",
        {
            "wrap": "net[0].requires_grad_(False)\nmodel = DDP(net)\nnet[0].requires_grad_(True)"
            + HERE
        },
        WRAPPED,
    ),
    "averaging misses a parameter": diverged(
        [0, 1],
        "2.bias too",
        {
            "wrap": BARE,
            "update": """
                for p in list(net.parameters())[:-1]:
                    dist.all_reduce(p.grad)  # <- here
                optimizer.step()
            """,
        },
        {"update": lines(AVERAGE, "optimizer.step()")},
    ),
    "a flat buffer misses the biases": diverged(
        [0, 1],
        "0.bias too",
        {
            "wrap": BARE,
            "update": """
                grads = [net[0].weight.grad, net[2].weight.grad]
                flat = nn.utils.parameters_to_vector(grads)
                dist.all_reduce(flat)  # <- here
                nn.utils.vector_to_parameters(flat, grads)
                optimizer.step()
            """,
        },
        {"update": lines(AVERAGE, "optimizer.step()")},
    ),
    "averaging after the step": diverged(
        [0, 1],
        "before every optimizer step",
        {"wrap": BARE, "after": "for p in net.parameters(): dist.all_reduce(p.grad)" + HERE},
        {"after": "", "update": lines(AVERAGE, "optimizer.step()")},
    ),
    "the wrong backward is synchronised": diverged(
        [0, 1],
        "outside no_sync()",
        {
            "prepare": "syncing = model.no_sync() if step % 2 else contextlib.nullcontext()" + HERE,
            "forward": "with syncing: loss = F.mse_loss(model(x), y)",
            "update": "if step % 2: optimizer.step(); optimizer.zero_grad()",
        },
        {"prepare": "syncing = contextlib.nullcontext() if step % 2 else model.no_sync()"},
    ),
    "bypassed through a method": diverged(
        [0, 1],
        "call what",
        {
            "model": """
                class Net(nn.Linear):
                    def loss(self, x, y):
                        return F.mse_loss(self(x), y)
                net = Net(8, 4)
            """,
            "forward": "loss = model.module.loss(x, y)" + HERE,
        },
        WRAPPER_CALLED,
    ),
    "averaging without a common start": diverged(
        [0, 1],
        "Broadcast rank 0's parameters",
        {
            "model": "net = nn.Linear(8, 4); net.bias.data.normal_(os.getpid() % 100 / 100 + rank)",
            "wrap": BARE,
            "init": "dist.init_process_group(backend); torch.manual_seed(1)",
            "update": lines(AVERAGE, STEP),
        },
        {"before": "for p in model.parameters(): dist.broadcast(p.data, 0)"},
    ),
    "no sampler": duplicate(
        "sampler=DistributedSampler(dataset)",
        {"data": LOADER.format("shuffle=True")},
        {"data": LOADER.format("sampler=DistributedSampler(data)")},
    ),
    "no sampler, under FSDP2": duplicate(
        "DistributedSampler", {"data": LOADER.format(""), "wrap": FSDP2}, SHARDED_DATA
    ),
    "no sampler, and dropout differs": duplicate(
        "DistributedSampler",
        {
            "model": "net = nn.Sequential(nn.Dropout(), nn.Linear(8, 4))",
            "data": LOADER.format(""),
            "before": "torch.manual_seed(rank)",
        },
        SHARDED_DATA,
    ),
    "one fixed batch, and dropout differs": duplicate(
        "add the rank to the seed",
        {
            "model": "net = nn.Sequential(nn.Dropout(), nn.Linear(8, 4))",
            "before": "batches = [torch.randn(6, 12).split(8, 1)] * 4; torch.manual_seed(rank)",
            "forward": "loss = F.mse_loss(model(x), y) / 2" + HERE,
        },
        {"before": "torch.manual_seed(rank); batches = [torch.randn(6, 12).split(8, 1)] * 4"},
    ),
    "two ranks of three share a shard": duplicate(
        "Leave `rank`",
        {"data": LOADER.format("sampler=DistributedSampler(data, 2, rank % 2)")},
        {"data": LOADER.format("sampler=DistributedSampler(data)")},
        ranks=[0, 2],
        nproc=3,
    ),
    "the same seed": duplicate(
        "add the rank to the seed",
        {
            "steps": 1,
            "forward": """
                x, y = torch.randn(6, 12, device=device).split(8, 1)
                loss = F.mse_loss(model(x), y)  # <- here
            """,
        },
        {"before": "torch.manual_seed(rank)"},
    ),
    "a replaced head": detached(
        "after the model is wrapped",
        {
            "wrap": lines(SGD + HERE, "net[2] = nn.Linear(16, 4).to(device)", "model = DDP(net)"),
            "optimizer": "",
        },
        {"optimizer": SGD},
    ),
    "an optimizer from before FSDP2": detached(
        "after the model is wrapped",
        {"wrap": lines(SGD + HERE, FSDP2), "optimizer": ""},
        {"optimizer": SGD},
    ),
    "an optimizer from before FSDP1": detached(
        "after the model is wrapped",
        {"steps": 1, "wrap": lines(SGD + HERE, FSDP1), "optimizer": ""},
        {"optimizer": SGD.replace("net", "model")},
    ),
    "a layer left out": detached(
        "Give it 0.weight",
        {"steps": 12, "optimizer": SGD.replace("net", "net[2]") + HERE},
        {"optimizer": SGD},
    ),
    "zero_grad before step": detached(
        "zero_grad() after step()", {"update": "optimizer.zero_grad()\n" + STEP}, STEPPED
    ),
    "no step": detached(
        "Call its step()",
        {"optimizer": SGD + HERE, "update": ""},
        STEPPED,
        stage="after_first_backward",
    ),
    "no group": alone(
        "Call torch.distributed.init_process_group()",
        {"init": "", "wrap": BARE, "update": STEP},
        {"init": "dist.init_process_group(backend)", "wrap": "model = DDP(net)"},
    ),
    "only the loss is averaged": alone(
        "wrap the model",
        {
            "steps": 12,
            "wrap": BARE,
            "update": "dist.all_reduce(loss.detach()); dist.barrier()\n" + STEP,
        },
        {"wrap": "model = DDP(net)"},
    ),
    "the weights are gathered only to be looked at": alone(
        "wrap the model",
        {
            "wrap": BARE,
            "update": STEP,
            "after": "dist.all_gather(list(x.new_empty(world, 16, 8)), net[0].weight.data)",
        },
        WRAPPED,
    ),
    "bare tensors, updated by hand": alone(
        "wrap the model",
        {
            "wrap": "w = torch.zeros(8, 4, device=device, requires_grad=True)",
            "optimizer": "",
            "prepare": "w.grad = None",
            "forward": "loss = F.mse_loss(x @ w, y)",
            "backward": BACKWARD,
            "update": "w.data -= 0.1 * w.grad",
        },
        {
            "wrap": "model = DDP(nn.Linear(8, 4, bias=False).to(device)); w = model.module.weight",
            **WRAPPER_CALLED,
        },
        stage="after_first_backward",
    ),
    "a NaN batch, late": non_finite(
        [1],
        "all_reduce a flag",
        {"steps": 60, "prepare": POISON.format(1, 50)},
        SKIPPED_TOGETHER,
        nproc=3,
    ),
    "a NaN gradient, once gradients are only sampled": non_finite(
        [1],
        "add an epsilon",
        {
            "steps": 40,
            "model": "net = nn.Sequential(nn.Linear(8, 80_000), nn.Linear(80_000, 4))",
            "optimizer": SGD.replace("0.05", "1e-6"),
            "forward": "loss = (model(x).square().mean() * ((rank, step) != (1, 38))).sqrt()",
        },
        {"forward": "loss = (model(x).square().mean() * ((rank, step) != (1, 38)) + 1e-8).sqrt()"},
    ),
    "a NaN in the last step": non_finite(
        [0], "batch", {"prepare": POISON.format(0, 3)}, SKIPPED_TOGETHER
    ),
    "a NaN in the first forward": non_finite(
        [1],
        "batch",
        {
            "prepare": POISON.format(1, 0),
            "forward": "loss = model(x).sum()" + HERE,
            "backward": "loss.backward()",
        },
        {"prepare": "optimizer.zero_grad()"},
        stage="first_forward",
    ),
    "a rank skips its NaN batch alone": non_finite(
        [1],
        "all_reduce a flag",
        {"prepare": POISON.format(1, 1), "update": "if loss.isfinite(): optimizer.step()"},
        SKIPPED_TOGETHER,
    ),
    "all labels ignored": non_finite(
        [0],
        "-100",
        {
            "forward": """
                labels = torch.full([6], -100 if (rank, step) == (0, 2) else 1, device=device)
                loss = F.cross_entropy(model(x), labels)
            """
        },
        SKIPPED_TOGETHER,
    ),
    "the rate is too high": non_finite(
        [0, 1],
        "Lower the learning rate",
        {"steps": 9, "optimizer": SGD.replace("0.05", "1e25")},
        {"optimizer": SGD},
    ),
    "a NaN, updated by hand": non_finite(
        [1],
        "batch",
        {
            "optimizer": "",
            "prepare": "if (rank, step) == (1, 2): x[0] = float('nan')",
            "update": BY_HAND,
        },
        {"prepare": ""},
        stage="after_first_backward",
    ),
}
for name, parts in {
    "DDP": {},
    "FSDP1": {"wrap": FSDP1},
    "FSDP2": {"wrap": FSDP2},
    "all_reduce by hand": {"wrap": BARE, "update": lines(AVERAGE, "optimizer.step()")},
}.items():
    ROOT = "loss = (model(x).square().mean() * ((rank, step) != (1, 2)) + {}).sqrt()"
    FAULTS[f"a NaN gradient under {name}"] = non_finite(
        [1], "add an epsilon", {"forward": ROOT.format(0), **parts}, {"forward": ROOT.format(1e-8)}
    )

CORE = [
    *("bypassed wrapper", "an edit in place", "averaging misses a parameter", "no sampler"),
    *("one fixed batch, and dropout differs", "an optimizer from before FSDP2", "no group"),
    *("a NaN in the last step", "a NaN in the first forward", "a NaN, updated by hand"),
    "a NaN gradient under DDP",
]


@pytest.mark.parametrize(("device", "name"), cases_on_devices(FAULTS, CORE))
def test_fault_is_named_and_its_fix_works(cluster, tmp_path, name):
    fault = FAULTS[name]
    path, verdict = verdict_on(cluster, tmp_path, script(**fault.broken), fault.nproc)
    found = (verdict.outcome, verdict.cause, verdict.ranks, verdict.stage)
    assert found == ("suspect", fault.cause, fault.ranks, fault.stage), verdict
    assert (verdict.location.file, verdict.location.line) == (str(path), marked_line(path))
    assert fault.advice in verdict.fixes[0]
    assert cluster.state.status == "finished"
    _, verdict = verdict_on(cluster, tmp_path, script(**fault.broken | fault.fixed), fault.nproc)
    assert verdict.outcome == "ok", verdict
