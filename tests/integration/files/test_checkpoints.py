"""Loads that miss, memory that is never initialised, and saves that are not whole."""

import pytest

from tests.integration.files.cases import Fault, check_fault_and_fix, run
from tests.support import cases_on_devices, cpu_only

STAGE_ONE = """
        first = DDP(build().to(device))
        if rank == 0:
            torch.save({}, path)
        dist.barrier()
        net = build().to(device)
        saved = torch.load(path, map_location="cpu")
        {}  # <- here
        train(DDP(net))
"""
UNWRAP = ("first.state_dict()", "first.module.state_dict()")
ROTARY = """
        class Rotary(nn.Linear):
            def __init__(self):
                super().__init__(8, 4)
                self.register_buffer("scale", torch.arange(8.0), persistent=False)
            def forward(self, x):
                return super().forward(x * self.scale.nan_to_num().clamp(1, 2))
        weights = Rotary().state_dict()
        with torch.device("meta"):
            net = Rotary()
"""

NOT_LOADED = {
    "a wrapper's prefix": Fault(
        STAGE_ONE.format("first.state_dict()", "net.load_state_dict(saved, strict=False)"),
        "Strip the prefix `module.`",
        UNWRAP,
    ),
    "a merge that hides the prefix": Fault(
        STAGE_ONE.format(
            "first.state_dict()",
            "net.load_state_dict({k: saved.get(k, v) for k, v in net.state_dict().items()})",
        ),
        "Strip the prefix `module.`",
        UNWRAP,
    ),
    "a filter that leaves nothing": Fault(
        STAGE_ONE.format(
            "first.state_dict()",
            "net.load_state_dict({k: saved[k] for k in net.state_dict() if k in saved}, False)",
        ),
        "Strip the prefix `module.`",
        UNWRAP,
    ),
    "the whole checkpoint": Fault(
        STAGE_ONE.format(
            "{'step': 1, 'net': first.module.state_dict()}", "net.load_state_dict(saved, False)"
        ),
        'checkpoint["net"]',
        ("(saved, False)", "(saved['net'])"),
    ),
    "a full state dict for shards": Fault(
        """
        saved = {f"_orig_mod.{name}": value for name, value in build().state_dict().items()}
        net = fully_shard(build().to(device))
        options = states.StateDictOptions(full_state_dict=True, strict=False)
        states.set_model_state_dict(net, saved, options=options)  # <- here
        train(net)
        """,
        "Strip the prefix `_orig_mod.`",
        ("_orig_mod.", ""),
    ),
    "on rank 0 alone, before sharding": Fault(
        """
        saved, net = build().state_dict(), build().to(device)
        if rank == 0:
            net.load_state_dict(saved)  # <- here
        train(fully_shard(net))
        """,
        "on every rank",
        ("if rank == 0:", "if True:"),
        (1,),
    ),
    "a buffer after to_empty": Fault(
        ROTARY
        + """
        fully_shard(net).to_empty(device=device)  # <- here
        states.set_model_state_dict(net, weights, options=FULL)
        train(net)
        """,
        "Initialise `scale`",
        ("train(net)", "net.scale.copy_(torch.arange(8.0)); train(net)"),
    ),
    "FSDP's param_init_fn": Fault(
        """
        with torch.device("meta"):
            net = nn.Linear(8, 4, bias=False)
        def materialise(module):
            module.to_empty(device=device, recurse=False)  # <- here
        train(FSDP(net, device_id=device, param_init_fn=materialise))
        """,
        "reset_parameters()",
        ("recurse=False)", "recurse=False).reset_parameters()"),
        (0,),
    ),
    "skip_init": Fault(
        """
        net = nn.utils.skip_init(nn.Linear, 8, 4)  # <- here
        net.weight.data.normal_()
        train(DDP(net.to(device)))
        """,
        "Initialise `bias`",
        ("normal_()", "normal_(); net.bias.data.zero_()"),
    ),
    "torch.empty": Fault(
        """
        net = nn.Linear(8, 4)
        net.bias = nn.Parameter(torch.empty(4))  # <- here
        train(DDP(net.to(device)))
        """,
        "nn.init",
        ("train(", "nn.init.zeros_(net.bias); train("),
    ),
}

GATHERED = "weights = states.get_model_state_dict(net, options=FULL)"


def saving(wrap, weights, save="torch.save(weights, path)", guard="rank == 0", **more):
    body = f"""
        net = {wrap}
        optimizer = train(net)
        {weights}
        if {guard}:
            {save}  # <- here
    """
    more.setdefault("cure", (weights, GATHERED))
    return Fault(body, "full state dict", **{"ranks": (0,), **more})


FSDP1 = "FSDP(build(), device_id=device, use_orig_params=True)"
FSDP2 = "fully_shard(build().to(device))"
SAFETENSORS = "safetensors.torch.save_file(weights, path)"
COPIES = "weights = {name: p.detach().cpu().clone() for name, p in net.named_parameters()}"
OPTIMIZER = "weights = optimizer.state_dict()"

INCOMPLETE = {
    "flat shards": saving(FSDP1, COPIES),
    "a flat parameter": saving("FSDP(build(), device_id=device)", COPIES, SAFETENSORS),
    "DTensors": saving(FSDP2, "weights = {'step': 2, 'model': net.state_dict()}"),
    "local tensors": saving(
        FSDP2, "weights = {k: v.to_local() for k, v in net.state_dict().items()}", SAFETENSORS
    ),
    "an optimizer's shard": saving(
        FSDP1,
        OPTIMIZER,
        cure=(OPTIMIZER, "weights = states.get_optimizer_state_dict(net, optimizer, options=FULL)"),
    ),
    "on a rank that gathered nothing": saving(
        FSDP2,
        f"FULL.cpu_offload = True; {GATHERED}",
        guard="rank == 1",
        cure=("rank == 1", "rank == 0"),
        ranks=(1,),
    ),
    "one stage of a pipeline": Fault(
        """
        stage = pipelining.PipelineStage(build().to(device), rank, world, device)
        if rank == 0: torch.save(stage.submod.state_dict(), out / "model.pt")  # <- here
        """,
        "on every rank, to a file of its own",
        (
            'if rank == 0: torch.save(stage.submod.state_dict(), out / "',
            'torch.save(stage.submod.state_dict(), out / f"{rank}-',
        ),
        (0,),
    ),
    "and then loaded": Fault(
        saving(FSDP1, COPIES).body
        + """
        dist.barrier()
        build().load_state_dict(torch.load(path))
        """,
        "full state dict",
        (COPIES, GATHERED),
        (0,),
        "failed",
    ),
}

MISMATCHES = {
    "a strict load with a prefix": Fault(
        STAGE_ONE.format("first.state_dict()", "net.load_state_dict(saved)"),
        "unwrapped model",
        UNWRAP,
        outcome="failed",
    ),
    "fewer shards than ranks": Fault(
        """
        torch.save(1, out / "shard-0.pt") if rank == 0 else None
        dist.barrier()
        torch.load(out / f"shard-{rank}.pt")  # <- here
        """,
        "number of ranks",
        ('"shard-0.pt") if rank == 0 else None', 'f"shard-{rank}.pt")'),
        (1,),
        "failed",
    ),
}

TWO_FORWARDS = Fault(
    """
    class DDP(DDP):
        def _sync_buffers(self):  # as in torch 2.6; 2.13 hides the change from autograd
            with torch.no_grad():
                self._sync_module_buffers(0)
    net = DDP(nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4)).to(device))
    real, fake = torch.randn(2, 6, 8, device=device) + rank
    (net(real).square().mean() + net(fake).square().mean()).backward()  # <- here
    """,
    "broadcast_buffers=False",
    (".to(device))", ".to(device), broadcast_buffers=False)"),
    outcome="failed",
)

FAULTS = {
    **{name: (fault, "weights-not-loaded") for name, fault in NOT_LOADED.items()},
    **{name: (fault, "checkpoint-incomplete") for name, fault in INCOMPLETE.items()},
    **{name: (fault, "checkpoint-mismatch") for name, fault in MISMATCHES.items()},
    "two forwards": (TWO_FORWARDS, "buffer-modified-in-place"),
}
CORE = ["a buffer after to_empty", "flat shards"]

DELIBERATE_LOADS = """
    saved = build().state_dict()
    net = nn.Sequential(*build()[:2], nn.Identity(), nn.Linear(16, 4))
    net.load_state_dict(saved, strict=False)  # under a new head
    net[:1].load_state_dict(saved, strict=False)  # a part of the checkpoint
    other = build()
    for part in ({"0.weight": saved["0.weight"]}, {"elsewhere.weight": saved["0.weight"]}):
        other.load_state_dict(part, strict=False)
    retried = build()
    if retried.load_state_dict({f"module.{k}": v for k, v in saved.items()}, False).missing_keys:
        retried.load_state_dict(saved)
    torch.save({f"module.{k}": v for k, v in saved.items()}, out / f"{rank}.pt")
    wrapped = torch.load(out / f"{rank}.pt")
    build().load_state_dict({k[7:]: v for k, v in wrapped.items()}, assign=True)
    if rank > 0:  # DDP sends rank 0's weights
        net.to_empty(device="cpu")
    else:
        net[0].load_state_dict(build()[0].state_dict())
    later = build().to_empty(device="cpu")
    train(DDP(net.to(device)))
    later.load_state_dict(saved)
"""
SHARDED_SAVES = f"""
    for number, net in enumerate([{FSDP1}, {FSDP2}]):
        optimizer = train(net)
        both = dict(model=dict(net.named_parameters()), optimizer=optimizer.state_dict())
        torch.save(both, out / f"model{{number}}-rank{{rank}}.pt")
        weights = states.get_model_state_dict(net)
        dcp.save(weights, checkpoint_id=out / f"dcp{{number}}")
        dcp.load(weights, checkpoint_id=out / f"dcp{{number}}")
        states.set_model_state_dict(net, weights)
    halves = nn.Sequential(nn.Sequential(nn.Linear(8, 4)), nn.Sequential(nn.Linear(4, 8)))
    halves = fully_shard(halves)  # the second bias's shard has the first one's name and shape
    whole = states.get_model_state_dict(halves, options=FULL)
    if rank == 0:
        torch.save(whole, path)
    stage = pipelining.PipelineStage(build(), rank, world, device)
    stages = [None] * world
    dist.all_gather_object(stages, stage.submod.state_dict())
    if rank == 0:
        torch.save(stages, out / "stages.pt")
    del stage
    FULL.cpu_offload = True  # only rank 0 gets anything
    torch.save(states.get_model_state_dict(net, options=FULL), out / f"weights-{{rank}}.pt")
"""
OWN_BUFFER = """
    class Counting(nn.Linear):
        def forward(self, x):
            y = super().forward(x) * self.count
            self.count += 1
            return y
    net = Counting(8, 4)
    net.register_buffer("count", torch.ones(4))
    train(DDP(net))
"""


@pytest.mark.parametrize(("device", "name"), cases_on_devices(FAULTS, CORE))
def test_a_fault_is_named_and_its_fix_cures(cluster, tmp_path, name):
    check_fault_and_fix(cluster, tmp_path, *FAULTS[name])


@cpu_only
@pytest.mark.parametrize("body", [DELIBERATE_LOADS, SHARDED_SAVES], ids=["loads", "saves"])
def test_partial_loads_and_sharded_checkpoints_are_ok(cluster, tmp_path, body):
    _, verdict = run(cluster, tmp_path, body)
    assert verdict.outcome == "ok", verdict


@cpu_only
def test_what_rank_0_loads_alone_may_reach_the_others_as_an_object(cluster, tmp_path):
    body = """
        net = build()
        if rank == 0:
            net.load_state_dict(build().state_dict())
        dist.broadcast_object_list(box := [net.state_dict()])
        net.load_state_dict(box[0])
        train(fully_shard(net))
    """
    _, verdict = run(cluster, tmp_path, body)
    assert verdict.outcome == "ok", verdict


@cpu_only
def test_ddp_is_not_blamed_for_a_buffer_that_the_model_changes(cluster, tmp_path):
    _, verdict = run(cluster, tmp_path, OWN_BUFFER)
    assert verdict.cause == "user-error"
