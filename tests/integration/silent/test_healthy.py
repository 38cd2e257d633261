"""Runs that look like silent faults, and are not."""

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
from tests.support import cases_on_devices

DROPOUT = "net = nn.Sequential(nn.Dropout(), nn.Linear(8, 4))"
OWN_SEED = "torch.manual_seed(rank)"
SAME_DATA = "batches = [torch.randn(6, 12).split(8, 1) for _ in range({steps})]"
POISON = "x[0, 0] = float('nan') if (rank, step) == (1, 1) else 0"
SCALED = {
    "before": "scaler = torch.amp.GradScaler(device.type, init_scale=2.0**21)",
    "forward": """
        with torch.autocast(device.type, torch.float16):
            loss = F.mse_loss(model(x).float(), y)
    """,
    "backward": "scaler.scale(loss).backward()",
    "update": "scaler.step(optimizer); scaler.update()",
    "end": "assert scaler.get_scale() < 2.0**21",
}

HEALTHY = {
    "plain": script(steps=14),
    "one step": script(steps=1),
    "accumulation": script(
        steps=26,
        prepare="last = step % 13 == 12",
        forward="""
            with contextlib.nullcontext() if last else model.no_sync():
                F.mse_loss(model(x), y).backward()
        """,
        backward="",
        update="if last: optimizer.step(); optimizer.zero_grad()",
    ),
    "join": script(
        before="batches = batches[: 2 + 2 * rank]; joined = model.join(); joined.__enter__()",
        end="joined.__exit__(None, None, None)",
    ),
    "seeds differ before DDP": script(model="torch.manual_seed(rank); net = nn.Linear(8, 4)"),
    "FSDP1": script(wrap=FSDP1),
    "FSDP1 with original parameters": script(wrap=FSDP1[:-1] + ", use_orig_params=True)"),
    "FSDP2": script(wrap=FSDP2, steps=12),
    "ZeRO": script(
        optimizer="optimizer = dist.optim.ZeroRedundancyOptimizer("
        "model.parameters(), torch.optim.Adam, lr=0.01)"
    ),
    "pipeline": script(
        model="net = nn.Linear(8, 4) if rank else nn.Linear(8, 8)",
        wrap="""
            model = net
            stage = dist.pipelining.PipelineStage(net, rank, 2, device)
            schedule = dist.pipelining.ScheduleGPipe(stage, 2, loss_fn=F.mse_loss)
        """,
        data=SAME_DATA,
        forward="schedule.step(target=y) if rank else schedule.step(x)",
        backward="",
    ),
    "pipeline by hand": script(
        model="torch.manual_seed(rank); net = nn.Linear(8, 8)",
        wrap=BARE,
        data=SAME_DATA,
        forward="""
            passed = torch.empty(6, 8, device=device)
            if rank == 0:
                hidden = model(x)
                dist.send(hidden.detach(), 1); dist.recv(passed, 1)
                hidden.backward(passed)
            else:
                dist.recv(passed, 0)
                F.mse_loss(model(passed.requires_grad_())[:, :4], y).backward()
                dist.send(passed.grad, 0)
        """,
        backward="",
    ),
    "tensor parallel": script(
        wrap="""
            tp = dist.tensor.parallel
            mesh = dist.device_mesh.init_device_mesh(device.type, (world,))
            plan = {"0": tp.ColwiseParallel(), "2": tp.RowwiseParallel()}
            model = tp.parallelize_module(net, mesh, plan)
        """,
        data=SAME_DATA,
    ),
    "tensor parallel by hand": script(
        model="torch.manual_seed(rank); net = nn.Linear(8, 4); torch.manual_seed(0)",
        wrap=BARE,
        data=SAME_DATA,
        forward="part = model(x); dist.all_reduce(part.data); loss = F.mse_loss(part, y)",
    ),
    "all_reduce by hand": script(wrap=BARE, backward=lines("loss.backward()", AVERAGE)),
    "all_reduce and update by hand": script(
        steps=12, wrap=BARE, optimizer="", prepare="", update=lines(AVERAGE, BY_HAND)
    ),
    "local SGD": script(
        steps=17,
        wrap=BARE,
        after="""
            if step % 15 == 14:
                for p in model.parameters():
                    dist.all_reduce(p.data); p.data /= world
        """,
    ),
    "local SGD through a flat copy": script(
        steps=17,
        wrap=BARE,
        after="""
            if step % 15 == 14:
                flat = nn.utils.parameters_to_vector(model.parameters()).detach()
                dist.all_reduce(flat)
                nn.utils.vector_to_parameters(flat / world, model.parameters())
        """,
    ),
    "post-local SGD": script(
        steps=8,
        optimizer="""
            from torch.distributed.algorithms.model_averaging import averagers
            local = torch.optim.SGD(model.parameters(), lr=0.05)
            optimizer = dist.optim.PostLocalSGDOptimizer(local, averagers.PeriodicModelAverager(3))
        """,
        forward="with model.no_sync(): loss = F.mse_loss(model(x), y)",
    ),
    "post-local SGD after a warm-up": script(
        steps=18,
        before="""
            from torch.distributed.algorithms.model_averaging import averagers
            averager = averagers.PeriodicModelAverager(3, warmup_steps=12)
        """,
        prepare="optimizer.zero_grad(); model.require_backward_grad_sync = step < 12",
        after="averager.average_parameters(model.parameters())",
    ),
    "BatchNorm": script(model="net = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 4))"),
    "GAN": script(
        steps=13,
        before="""
            critic = DDP(nn.Linear(4, 1).to(device))
            critic_optimizer = torch.optim.Adam(critic.parameters())
        """,
        forward="loss = critic(torch.cat([model(x), y])).mean()",
        update="critic_optimizer.step()\nif step == 11: optimizer.step()",
    ),
    "frozen layers": script(wrap="net[0].requires_grad_(False); model = DDP(net)"),
    "a teacher that is not frozen": script(
        before="teacher = nn.Linear(8, 4).to(device).eval()",
        forward="loss = F.mse_loss(model(x), teacher(x))",
    ),
    "another model's gradients were tried out first": script(
        steps=12,
        wrap="""
            trial = DDP(nn.Linear(8, 4).to(device))
            trial(torch.full([6, 8], 1.0 + rank, device=device)).sum().backward()
            model = DDP(net)
        """,
    ),
    "master weights": script(
        optimizer="""
            masters = [p.detach().clone().requires_grad_() for p in model.parameters()]
            optimizer = torch.optim.SGD(masters, lr=0.05)
        """,
        update="""
            for p, master in zip(model.parameters(), masters): master.grad, p.grad = p.grad, None
            optimizer.step()
            for p, master in zip(model.parameters(), masters): p.data.copy_(master)
        """,
    ),
    "warm-up from 0": script(
        before="warmup = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda s: s // 3 / 9)",
        after="warmup.step()",
    ),
    "layers join the optimizer later": script(
        steps=14,
        optimizer="optimizer = torch.optim.SGD(net[2].parameters(), lr=0.05)",
        after="if step == 11: optimizer.add_param_group({'params': net[0].parameters()})",
    ),
    "the same clipping everywhere": script(
        update="nn.utils.clip_grad_norm_(model.parameters(), 0.1); optimizer.step()",
        after="net[0].weight.data.clamp_(-0.2, 0.2)",
    ),
    "LBFGS": script(
        optimizer="optimizer = torch.optim.LBFGS(model.parameters(), max_iter=1)",
        forward="def closure(): F.mse_loss(model(x), y).backward(); return 1.0",
        backward="",
        update="optimizer.step(closure)",
    ),
    "fp16 steps that the scaler skips": script(steps=12, **SCALED),
    "only skipped steps": script(steps=2, **SCALED),
    "a fused optimizer skips them itself": script(
        steps=12, optimizer="optimizer = torch.optim.Adam(model.parameters(), fused=True)", **SCALED
    ),
    "skips its NaN batches before backward": script(
        prepare=lines("optimizer.zero_grad()", POISON),
        backward="""
            bad = loss.isnan().float(); dist.all_reduce(bad)
            if bad: continue
            loss.backward()
        """,
    ),
    "skips its NaN batches after backward": script(
        prepare=lines("optimizer.zero_grad()", POISON),
        update="if nn.utils.clip_grad_norm_(model.parameters(), 1).isfinite(): optimizer.step()",
    ),
    "scrubs its NaN gradients": script(
        prepare=lines("optimizer.zero_grad()", POISON),
        update="[p.grad.nan_to_num_(0) for p in model.parameters()]; optimizer.step()",
    ),
    "only a mask is equal": script(
        model="""
            class Masked(nn.Linear):
                def forward(self, mask, x):
                    return super().forward(x * mask)
            net = Masked(8, 4)
        """,
        forward="loss = F.mse_loss(model(torch.ones_like(x), x=x), y)",
    ),
    "only the targets differ": script(forward="loss = F.mse_loss(model(torch.randn_like(x)), y)"),
    "a fixed input under dropout, and targets that differ": script(
        model=DROPOUT, before=OWN_SEED, forward="loss = F.mse_loss(model(torch.ones_like(x)), y)"
    ),
    "a fixed input under dropout, and targets that differ in a loss of the script's own": script(
        model=DROPOUT,
        before=OWN_SEED,
        forward="""
            out = model(torch.ones_like(x))
            loss = F.mse_loss(out, torch.ones_like(y)) + (out - y).square().mean()
        """,
    ),
    "a toy model's gradients, averaged in one flat tensor": script(
        model="net = nn.Linear(4, 1)",
        wrap=BARE,
        forward="loss = model(y).square().mean()",
        update="""
            flat = torch.cat([net.weight.grad[0], net.bias.grad])
            dist.all_reduce(flat)
            net.weight.grad[0], net.bias.grad[:] = flat.split(4)
            optimizer.step()
        """,
    ),
    "each rank optimises inputs of its own": script(
        wrap="model = net.eval(); torch.manual_seed(rank)",
        optimizer="""
            found = torch.randn(6, 8, device=device, requires_grad=True)
            optimizer = torch.optim.Adam([found])
        """,
        forward="loss = F.mse_loss(model(found), y)",
    ),
    "adversarial training, with an optimizer for the perturbation": script(
        prepare="""
            delta = torch.zeros_like(x, requires_grad=True)
            attack = torch.optim.SGD([delta], lr=0.1, maximize=True)
            F.mse_loss(model(x + delta), y).backward()
            attack.step()
            optimizer.zero_grad()
            x = x + delta.detach()
        """
    ),
    "rank 0 trains a probe of its own among the first steps": script(
        steps=16,
        before="probe = nn.Linear(8, 4).to(device); tuner = torch.optim.SGD(probe.parameters())",
        prepare="""
            if rank == 0 and step in (0, 3, 12): probe(x).sum().backward(); tuner.step()
            optimizer.zero_grad()
        """,
        end="dist.barrier()",
    ),
    "rank 0 fits a new probe for each evaluation": script(
        steps=14,
        after="""
            if rank == 0 and step % 4 == 1:
                probe = nn.Linear(8, 4).to(device); tuner = torch.optim.SGD(probe.parameters())
                probe(x).sum().backward(); tuner.step()
        """,
    ),
    "each rank fits a copy to its own batch, as in meta-learning": script(
        steps=6,
        prepare="""
            fast = copy.deepcopy(net); inner = torch.optim.SGD(fast.parameters(), lr=0.1)
            F.mse_loss(fast(x), y).backward(); inner.step()
            optimizer.zero_grad()
        """,
    ),
    "each rank tries a learning rate of its own": script(
        wrap=BARE,
        optimizer="optimizer = torch.optim.SGD(model.parameters(), lr=0.01 * (1 + rank))",
        data="""
            data = TensorDataset(*torch.randn(48, 12).split(8, 1))
            batches = DataLoader(data, 6, shuffle=True, generator=generator)
        """,
    ),
    "a head of its own size on each rank": script(
        steps=12,
        wrap="model = nn.Sequential(DDP(net), nn.Linear(4, 3 + rank).to(device))",
        forward="loss = model(x).square().mean()",
    ),
    "a warm-up on a dummy batch": script(before="batches[0] = torch.ones(6, 12).split(8, 1)"),
    "a busy rank 0": script(
        after="""
            if rank == 0:
                with torch.no_grad(): [net(x.new_ones(64, 8)) for _ in range(300)]
            dist.barrier()
        """
    ),
    "caught exceptions": script(
        prepare="""
            optimizer.zero_grad()
            with contextlib.suppress(RuntimeError): net(x.new_ones(3))
        """
    ),
    "compiled": script(
        steps=12,
        wrap="model = torch.compile(DDP(net), backend='aot_eager')",
        before="torch._dynamo.config.error_on_recompile = True",
    ),
    "a compiled function calls the model": script(
        steps=12,
        wrap=BARE,
        before="""
            model(batches[0][0].to(device)); torch._dynamo.config.error_on_recompile = True
            compute = torch.compile(lambda x: model(x).sum(), backend="eager", fullgraph=True)
        """,
        forward="loss = compute(x)",
        backward=lines("loss.backward()", AVERAGE),
    ),
    "a compiled function makes the first forward": script(
        wrap=BARE,
        before="""
            torch._dynamo.config.error_on_recompile = True
            compute = torch.compile(lambda x: model(x).sum(), backend="eager", fullgraph=True)
        """,
        forward="loss = compute(x)",
        backward=lines("loss.backward()", AVERAGE),
    ),
    "trained alone before it is wrapped": script(
        steps=15, wrap=BARE, after="if step == 11: model = DDP(net)"
    ),
    "inference": script(
        wrap=BARE, data=SAME_DATA, forward="with torch.no_grad(): model(x)", backward="", update=""
    ),
}

CORE = [
    *("plain", "accumulation", "join", "FSDP1", "FSDP2", "pipeline", "tensor parallel"),
    *("local SGD", "master weights", "fp16 steps that the scaler skips"),
    *("skips its NaN batches after backward", "compiled"),
]


@pytest.mark.parametrize(("device", "name"), cases_on_devices(HEALTHY, CORE))
def test_healthy_runs_are_ok(cluster, tmp_path, name):
    _, verdict = verdict_on(cluster, tmp_path, HEALTHY[name])
    assert (verdict.outcome, cluster.state.status) == ("ok", "finished"), verdict


@pytest.mark.exhaustive
def test_one_rank_trains_alone_by_right(cluster, tmp_path):
    _, verdict = verdict_on(cluster, tmp_path, script(init="", wrap=BARE), nproc=1)
    assert verdict.outcome == "ok"


@pytest.mark.exhaustive
def test_tensor_parallel_ranks_share_a_batch_under_fsdp(cluster, tmp_path):
    source = script(
        wrap="""
            from torch.distributed.device_mesh import init_device_mesh
            mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("dp", "tp"))
            tp = dist.tensor.parallel
            plan = {"0": tp.ColwiseParallel(), "2": tp.RowwiseParallel()}
            tp.parallelize_module(net, mesh["tp"], plan)
            model = dist.fsdp.fully_shard(net, mesh=mesh["dp"])
        """,
        data=lines("torch.manual_seed(rank // 2)", SAME_DATA),
    )
    assert verdict_on(cluster, tmp_path, source, nproc=4)[1].outcome == "ok"


ON_THE_WAY = ["local SGD", "accumulation", "master weights", "GAN"]


@pytest.mark.parametrize(("device", "name"), cases_on_devices(ON_THE_WAY, ["local SGD"]))
def test_no_alarm_on_the_way_either(cluster, tmp_path, name):
    verdict_on(cluster, tmp_path, HEALTHY[name])
    cluster.restart("optimizer_step")
    assert cluster.why().outcome == "ok"
    cluster.resume(until_step=12)
    assert cluster.why().outcome == "ok"
