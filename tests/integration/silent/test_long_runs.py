"""Faults that begin after the first steps, or show only over many. Each has a healthy twin."""

from typing import NamedTuple

import pytest

from tests.integration.silent.scripts import AVERAGE, BARE, FSDP2, lines, script, verdict_on
from tests.support import cases_on_devices, marked_line, rerun, write_script

HERE = "  # <- here"
STEPS = 24
ADAM = "optimizer = torch.optim.Adam(model.parameters(), lr={})"
PLATEAU = "scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)"
OWN_METRIC = "metric = torch.tensor(-step if rank == 0 or step < 14 else 0.0, device=device) * 1.0"
SCHEDULE = "scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda s: {})"
EVERY_OTHER = "if step % 2: optimizer.step()"
HALF = "loss = F.mse_loss(model(x.bfloat16()).float(), y)"
ADAPTED = """
    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.base = nn.Linear(8, 8).requires_grad_(False)
            self.lora_A, self.lora_B = nn.Linear(8, 2, bias=False), nn.Linear(2, 8, bias=False)
            self.head = nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 4))
            nn.init.zeros_(self.lora_B.weight)
        def block(self, x):
            return self.base(x) + self.lora_B(self.lora_A(x))
        def forward(self, x):
            return self.head({})
    net = Adapted()
"""
CHECKPOINTED = "torch.utils.checkpoint.checkpoint(self.block, x, use_reentrant={})"
CLIP = "nn.utils.clip_grad_norm_(net.parameters(), 5)"
UNFREEZE = "if step == 11: net[0].requires_grad_(True)"
FIND_UNUSED = "model = DDP(net, find_unused_parameters=True)"


class Fault(NamedTuple):
    cause: str
    ranks: list[int]
    says: str
    advice: str
    broken: dict
    fixed: dict


def diverged(ranks, says, advice, broken, fixed):
    return Fault("replicas-diverged", ranks, says, advice, broken, fixed)


def ineffective(says, advice, broken, fixed):
    return Fault("ineffective-update", [0, 1], says, advice, broken, fixed)


def on_plateau(says, **parts):
    return diverged(
        [0, 1],
        says,
        "with all_reduce before scheduler.step()",
        {"before": PLATEAU, "after": lines(OWN_METRIC, "scheduler.step(metric)" + HERE), **parts},
        {"after": lines(OWN_METRIC, "dist.all_reduce(metric)", "scheduler.step(metric)")},
    )


FAULTS = {
    "a metric of its own": on_plateau("after step 16, because the learning rate"),
    "a metric of its own, under FSDP2": on_plateau("different rates from step 16", wrap=FSDP2),
    "a metric of its own, among the first steps": diverged(
        [0],
        "the optimizer's settings differ",
        "If it follows a metric",
        {"before": PLATEAU, "after": "scheduler.step(-step * rank)" + HERE},
        {"after": "scheduler.step(-step)"},
    ),
    "a rate set by hand": diverged(
        [0, 1],
        "after step 15",
        "on every rank",
        {"after": f"if rank and step == 13:\n    optimizer.param_groups[0]['lr'] = 0.01{HERE}"},
        {"after": "if step == 13: optimizer.param_groups[0]['lr'] = 0.01"},
    ),
    "a skipped step": diverged(
        [1],
        "after step 15, because rank 1 skipped",
        "on every rank or on none",
        {"update": f"if (rank, step) != (1, 14):\n    optimizer.step(){HERE}"},
        {"update": "if step != 14: optimizer.step()"},
    ),
    "one rank drops a batch by clearing its gradients": diverged(
        [1],
        "after step 15, because rank 1 cleared",
        "on every rank or on none",
        {"update": f"if (rank, step) == (1, 14):\n    model.zero_grad(){HERE}\noptimizer.step()"},
        {"update": "if step == 14: model.zero_grad()\noptimizer.step()"},
    ),
    "one rank clips, which matters only later": diverged(
        [0],
        "after step 15, because only rank 0 clipped",
        "in the same way on every rank",
        {
            "forward": "loss = F.mse_loss(model(x), y) * (50 if step == 14 else 1)",
            "update": f"if rank == 0:\n    {CLIP}{HERE}\noptimizer.step()",
        },
        {"update": f"{CLIP}; optimizer.step()"},
    ),
    "an adapter stays merged": ineffective(
        "2 of the 6 trainable tensors no longer get a gradient",
        "unmerge_adapter()",
        {
            "model": ADAPTED.format("self.block(x)"),
            "wrap": FIND_UNUSED,
            "before": "merge_adapter = lambda: setattr(net, 'block', net.base.forward)",
            "after": f"if step == 5:\n    merge_adapter(){HERE}",
        },
        {"after": "if step == 5: merge_adapter(); del net.block"},
    ),
    "the wrapper is replaced": diverged(
        [0, 1],
        "after step 15",
        "in another variable",
        {"after": f"if step == 13:\n    model = model.module{HERE}"},
        {"after": "if step == 13: saved = model.module"},
    ),
    "the wrapper is bypassed later": diverged(
        [0, 1],
        "after step 15",
        "call what DistributedDataParallel returned",
        {"forward": "loss = F.mse_loss((net if step > 13 else model)(x), y)" + HERE},
        {"forward": "loss = F.mse_loss(model(x), y)"},
    ),
    "unfrozen later": diverged(
        [0, 1],
        "after step 15, because 0.weight became trainable",
        "Wrap the model in DDP again",
        {
            "wrap": "net[0].requires_grad_(False); model = DDP(net)",
            "after": f"if step == 13:\n    net[0].requires_grad_(True){HERE}",
        },
        {"after": "if step == 13: net[0].requires_grad_(True); del model; model = DDP(net)"},
    ),
    "unfrozen later, and not given to the optimizer": Fault(
        "optimizer-detached",
        [0, 1],
        "optimizer holds 0.weight, 0.bias",
        "add_param_group()",
        {
            "wrap": FIND_UNUSED + "; net[0].requires_grad_(False)",
            "optimizer": "optimizer = torch.optim.SGD(net[2].parameters())" + HERE,
            "after": UNFREEZE,
        },
        {"after": UNFREEZE + "; optimizer.add_param_group({'params': net[0].parameters()})"},
    ),
    "one rank reloads": diverged(
        [0],
        "after step 15, because only rank 0 loaded",
        "on every rank",
        {
            "before": "best = copy.deepcopy(net.state_dict())",
            "after": f"if (rank, step) == (0, 13):\n    net.load_state_dict(best){HERE}",
        },
        {"after": "if step == 13: net.load_state_dict(best)"},
    ),
    "each rank draws new weights of its own": diverged(
        [0, 1],
        "after step 15",
        "in the same way on every rank",
        {
            "before": "data = torch.randn(4, generator=generator)",
            "after": f"if step == 13:\n    net[2].bias.data.copy_(data){HERE}",
        },
        {"after": "if step == 13: net[2].bias.data.zero_()"},
    ),
    "a layer is reset with each rank's own seed": diverged(
        [0, 1],
        "after step 15",
        "in the same way on every rank",
        {
            "before": "torch.manual_seed(rank)",
            "after": f"if step == 13:\n    net[2].reset_parameters(){HERE}",
        },
        {"before": ""},
    ),
    "one weight of many is edited": diverged(
        [0, 1],
        "at the end of the run",
        "in the same way on every rank",
        {
            "model": "net = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 4)); "
            "net.table = nn.Parameter(torch.zeros(200_000))",
            "forward": "loss = F.mse_loss(model(x), y) + 0",
            "wrap": "net.register_forward_hook(lambda m, _, out: out + m.table[0])\n"
            "model = DDP(net)",
            "after": f"if (rank, step) == (1, 13):\n    net.table.data[-1] = 1{HERE}",
        },
        {"after": "if step == 13: net.table.data[-1] = 1"},
    ),
    "a schedule that ends early": ineffective(
        "reached 0 at step 13",
        "as long as the run",
        {"before": SCHEDULE.format("max(0, 1 - s / 12)") + HERE, "after": "scheduler.step()"},
        {"before": SCHEDULE.format(f"max(0, 1 - s / {STEPS})")},
    ),
    "a warm-up that never begins": ineffective(
        "is 0 at every step",
        "Call scheduler.step()",
        {"before": SCHEDULE.format("min(1, s / 5)") + HERE},
        {"after": "scheduler.step()"},
    ),
    "zero_grad between micro-batches": ineffective(
        "thrown away",
        "just after optimizer.step()",
        {"prepare": "model.zero_grad(set_to_none=False)" + HERE, "update": EVERY_OTHER},
        {"prepare": "", "update": EVERY_OTHER + "; model.zero_grad(set_to_none=False)"},
    ),
    "an adapter inside a reentrant checkpoint": ineffective(
        "2 of the 6 trainable tensors never get a gradient",
        "use_reentrant=False",
        {"model": ADAPTED.format(CHECKPOINTED.format(True) + f"{HERE}\n    "), "wrap": FIND_UNUSED},
        {"model": ADAPTED.format(CHECKPOINTED.format(False))},
    ),
    "an adapter's output passes through a list": ineffective(
        "2 of the 6 trainable tensors never get a gradient",
        "in the loss's graph",
        {
            "model": ADAPTED.format(f"x.new_tensor(self.block(x).tolist()){HERE}\n    "),
            "wrap": FIND_UNUSED,
        },
        {"model": ADAPTED.format("self.block(x)")},
    ),
    "the loss is cut off from the whole model": ineffective(
        "4 of the 4 trainable tensors never get a gradient",
        "outside torch.no_grad()",
        {"forward": f"with torch.no_grad(): z = model(x){HERE}\nloss = z.sum().requires_grad_()"},
        {"forward": "loss = F.mse_loss(model(x), y)"},
    ),
    "an adapter that starts at zero": ineffective(
        "never get a gradient",
        "both start at zero",
        {
            "model": lines(ADAPTED.format("self.block(x)"), "nn.init.zeros_(net.lora_A.weight)"),
            "forward": "loss = F.mse_loss(model(x), y)" + HERE,
        },
        {"model": ADAPTED.format("self.block(x)")},
    ),
    "updates below bfloat16's precision": ineffective(
        "lost to rounding",
        "in float32",
        {
            "wrap": "model = DDP(net.bfloat16())" + HERE,
            "optimizer": ADAM.format(1e-5),
            "forward": HALF,
        },
        {
            "wrap": "model = DDP(net)",
            "forward": f"with torch.autocast(device.type, torch.bfloat16): {HALF}",
        },
    ),
    "every label is masked": ineffective(
        "the loss and the gradients are exactly 0",
        "labels or the mask",
        {
            "forward": "loss = ((model(x) - y) * 0).square().sum()",
            "backward": "loss.backward()" + HERE,
        },
        {"forward": "loss = ((model(x) - y) * 0.1).square().sum()"},
    ),
}
CORE = ["a metric of its own", "one weight of many is edited", "updates below bfloat16's precision"]


@pytest.mark.parametrize(("device", "name"), cases_on_devices(FAULTS, CORE))
def test_a_fault_is_named_and_its_fix_works(cluster, tmp_path, name):
    fault = FAULTS[name]
    path, verdict = verdict_on(cluster, tmp_path, script(STEPS, **fault.broken))
    assert (verdict.outcome, verdict.cause, verdict.ranks) == ("suspect", *fault[:2]), verdict
    assert fault.says in verdict.summary.replace("The ", "the ", 1)
    assert (verdict.location.file, verdict.location.line) == (str(path), marked_line(path))
    assert fault.advice in verdict.fixes[0]
    _, verdict = verdict_on(cluster, tmp_path, script(STEPS, **fault.broken | fault.fixed))
    assert verdict.outcome == "ok", verdict


HEALTHY = {
    "rank 0 swaps other weights in to evaluate, and keeps them at the end": {
        "before": "ema = {k: v.clone() for k, v in net.state_dict().items()}",
        "after": """
            if rank == 0 and step % 5 == 4:
                own = copy.deepcopy(net.state_dict())
                net.load_state_dict(ema); net.load_state_dict(own)
        """,
        "end": "if rank == 0: [p.data.copy_(ema[name]) for name, p in net.named_parameters()]",
    },
    "rank 0 trains a probe of its own": {
        "before": "probe = nn.Linear(8, 4).to(device); tuner = torch.optim.SGD(probe.parameters())",
        "after": "if rank == 0 and step > 12: probe(x).sum().backward(); tuner.step()",
    },
    "a layer that is unfrozen later has an optimizer of its own, which steps rarely": {
        "wrap": FIND_UNUSED + "; net[0].requires_grad_(False)",
        "optimizer": "optimizer, slow = (torch.optim.SGD(net[i].parameters()) for i in (2, 0))",
        "after": lines(UNFREEZE, "if step == 30: slow.step()"),
    },
    "a second model is trained after the first": {
        "after": """
            if step == 13:
                model = DDP(nn.Linear(8, 4).to(device))
                optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        """
    },
    "averaging by hand, in the channels_last format": {
        "model": "net = nn.Conv2d(2, 4, 2).to(memory_format=torch.channels_last)",
        "wrap": BARE,
        "forward": "loss = F.mse_loss(model(x.reshape(6, 2, 2, 2)).flatten(1), y)",
        "backward": lines("loss.backward()", AVERAGE),
    },
    "sharpness-aware steps use the first gradient": {
        "update": """
            moves = [0.01 * p.grad for p in model.parameters()]
            [p.data.add_(move) for p, move in zip(model.parameters(), moves)]
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            [p.data.sub_(move) for p, move in zip(model.parameters(), moves)]
            optimizer.step()
        """
    },
    "a batch is dropped now and then": {"update": "if step % 8 != 7: optimizer.step()"},
    "a spare head": {
        "model": "net = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 4)); "
        "net[0].pooler = nn.Linear(4, 4)",
        "wrap": FIND_UNUSED,
    },
    "bfloat16 at a rate that it can follow": {
        "wrap": "model = DDP(net.bfloat16())",
        "optimizer": ADAM.format(2e-3),
        "before": SCHEDULE.format("min(1, 2.0 ** (s - 12))"),
        "forward": HALF,
        "after": "scheduler.step()",
    },
    "a loss of 0 that has a gradient, as in GRPO": {
        "forward": "out = model(x); loss = ((out - out.detach()) * y).sum()"
    },
    "the schedule ends on a few steps at 0": {
        "before": SCHEDULE.format("max(0, 1 - s / 21)"),
        "after": "scheduler.step()",
    },
    "clipping inside a compiled function": {
        "before": """
            clip = lambda: nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            clip = torch.compile(clip, backend="eager", fullgraph=True)
        """,
        "update": "clip(); optimizer.step()",
    },
    "zero_grad and a scaler inside compiled functions": {
        "before": """
            scaler = torch.amp.GradScaler(device.type)
            clear = lambda x: net.zero_grad() or x + 1
            clear = torch.compile(clear, backend="eager", fullgraph=True)
            scale = lambda x: optimizer.zero_grad() or scaler.scale(x)
            scale = torch.compile(scale, backend="eager")
        """,
        "prepare": "clear(x)",
        "backward": "scale(loss).backward()",
        "update": "scaler.step(optimizer); scaler.update()",
    },
    "the model is copied and pickled by value": {
        "model": "class Net(nn.Linear): pass\nnet = Net(8, 4)",
        "end": """
            import cloudpickle, pickle
            for twin in (copy.deepcopy(net), pickle.loads(cloudpickle.dumps(net))):
                assert twin(x).equal(net(x))
        """,
    },
}


@pytest.mark.parametrize(("device", "name"), cases_on_devices(HEALTHY, list(HEALTHY)[:1]))
def test_healthy_runs_are_ok(cluster, tmp_path, name):
    _, verdict = verdict_on(cluster, tmp_path, script(STEPS, **HEALTHY[name]))
    assert (verdict.outcome, cluster.state.status) == ("ok", "finished"), verdict


def test_an_ok_says_what_was_checked_and_what_was_ignored(cluster, tmp_path):
    path = write_script(tmp_path, script(STEPS, **FAULTS["a schedule that ends early"].broken))
    assert "`--ignore ineffective-update`" in rerun(cluster, path).fixes[-1]
    verdict = rerun(cluster, path, ignore=("ineffective-update",))
    checked = "\n".join(verdict.checked)
    assert verdict.outcome == "ok"
    assert "because of --ignore: ineffective-update" in checked
    assert (
        f"after each later step up to {STEPS}\nReplicas were compared in full at the end" in checked
    )
    _, verdict = verdict_on(cluster, tmp_path, script(wrap=FSDP2))
    assert any(line.startswith("Not checked: equal replicas") for line in verdict.checked)
