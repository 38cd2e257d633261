import pytest

import nbdist
from nbdist.api.cluster import handle_for
from nbdist.views.text import step_text
from tests.integration.stepping.conftest import TRAINING
from tests.support import BACKENDS, cpu_only


def places(cluster):
    return [(rank.phase, *rank.completed[-1:]) for rank in cluster.state.ranks]


def facts(cluster, rank=0):
    return cluster.state.ranks[rank].stages[-1].facts


def test_each_step_ends_one_stage_and_shows_its_facts(start, device):
    cluster = start(TRAINING, 2)
    assert [rank.pause.reason for rank in cluster.state.ranks] == ["start", "start"]
    place = {"cpu": "cpu", "cuda": "cuda:0"}[device]
    expected = {
        "init_process_group": {"backend": BACKENDS[device], "device": place, "world size": "2"},
        "distribute": {"wrapper": "DistributedDataParallel"},
        "first_forward": {"inputs": "[3, 4] float32"},
        "first_backward": {"with a gradient": "2 of 2 trainable tensors"},
        "optimizer_step": {"optimizer": "SGD", "learning rate": "0.1"},
    }
    for stage, some_facts in expected.items():
        cluster.step()
        assert places(cluster) == [("paused", stage)] * 2
        assert some_facts.items() <= facts(cluster).items()
    cluster.step()
    assert cluster.state.status == "finished"
    assert cluster.why().outcome == "ok"
    assert cluster.why().stages == list(expected)


def test_the_gradient_norm_is_the_real_one(start):
    cluster = start(TRAINING, 1)
    cluster.step("first_backward")
    norms = cluster.eval("torch.cat([p.grad.flatten() for p in model.parameters()]).norm()")
    assert float(facts(cluster)["gradient norm"]) == pytest.approx(norms[0], rel=1e-5)


@pytest.mark.exhaustive
def test_a_pause_comes_after_the_assignment_of_a_statement_on_several_lines(start):
    cluster = start(TRAINING, 1)
    cluster.step("distribute")
    assert cluster.eval("type(model).__name__") == ["DistributedDataParallel"] * 2


@pytest.mark.exhaustive
def test_a_pause_follows_a_returned_value_to_its_caller(start):
    cluster = start("""
        dist.init_process_group(backend)
        def build():
            return DDP(nn.Linear(1, 1).to(device))
        wrapped = build()
        raise SystemExit
    """)
    cluster.step("distribute")
    assert cluster.eval("wrapped is _stage.model") == [True, True]


@cpu_only
def test_a_stage_of_the_users_own(start):
    cluster = start("""
        with nbdist.stage("data"):
            rows = [rank] * 3
        for epoch in range(3):
            with nbdist.stage(f"epoch{epoch}"):
                pass
    """)
    cluster.step("data")
    assert places(cluster) == [("paused", "data")] * 2
    assert cluster.eval("rows") == [[0, 0, 0], [1, 1, 1]]
    cluster.step("epoch1")
    assert cluster.eval("epoch") == [1, 1]


def test_a_stage_does_nothing_outside_nbdist():
    with nbdist.stage("data"):
        ran = True
    assert ran


@pytest.mark.exhaustive
def test_losses_and_reference_passes_are_not_the_first_forward(start):
    cluster = start("""
        dist.init_process_group(backend)
        model = DDP(nn.Linear(4, 2).to(device))
        nn.MSELoss()(torch.ones(1), torch.ones(1))
        with torch.no_grad():
            model.module(torch.ones(9, 4, device=device))
        model(torch.ones(3, 4, device=device))
    """)
    cluster.step("first_forward")
    assert facts(cluster)["inputs"] == "[3, 4] float32"


@pytest.mark.parametrize(
    ("wrapping", "wrapper"),
    [
        (
            "from torch.distributed.fsdp import FullyShardedDataParallel as FSDP\n"
            "policy = torch.distributed.fsdp.wrap.ModuleWrapPolicy({nn.Linear})\n"
            "model = FSDP(model, auto_wrap_policy=policy, device_id=device)",
            "FullyShardedDataParallel",
        ),
        (
            "from torch.distributed.fsdp import fully_shard\n"
            "for layer in model: fully_shard(layer)\n"
            "fully_shard(model)",
            "fully_shard",
        ),
    ],
    ids=["fsdp1", "fsdp2"],
)
def test_sharding_layer_by_layer_is_one_stage(start, wrapping, wrapper):
    cluster = start(f"""
dist.init_process_group(backend)
model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)).to(device)
{wrapping}
optimizer = torch.optim.AdamW(model.parameters())
model(torch.ones(3, 4, device=device) * rank).sum().backward()
optimizer.step()
""")
    cluster.step("distribute")
    assert (facts(cluster)["wrapper"], facts(cluster)["parameters on this rank"]) == (wrapper, "15")
    cluster.resume()
    assert cluster.state.ranks[1].completed == [
        *("init_process_group", "distribute", "first_forward", "first_backward", "optimizer_step")
    ]


@pytest.mark.exhaustive
def test_a_closure_runs_forward_and_backward_inside_the_step(start):
    cluster = start(
        """
        model = nn.Linear(2, 1).to(device)
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)
        def closure():
            loss = model(torch.ones(2, device=device)).square().sum()
            loss.backward()
            return loss
        optimizer.step(closure)
        """,
        nproc=1,
    )
    cluster.resume()
    assert cluster.why().stages == ["first_forward", "first_backward", "optimizer_step"]


RANK_0_FIRST = """
    dist.init_process_group(backend)
    if rank != 0:
        dist.barrier()
    with nbdist.stage("load"):
        pass
    if rank == 0:
        dist.barrier()
    model = DDP(nn.Linear(1, 1).to(device))
    print("end")
"""


def test_ranks_that_reach_a_stage_in_turn_never_deadlock(start):
    cluster = start(RANK_0_FIRST)
    cluster.step("load")
    assert places(cluster) == [("paused", "load"), ("running", "init_process_group")]
    assert "waits for rank 0" in step_text(cluster.state)
    assert cluster.why().outcome == "ok"
    with pytest.raises(nbdist.RankError, match="rank 1 is inside the script's own barrier"):
        cluster.eval("dist.all_reduce(torch.ones(1, device=device))", [0])
    cluster.step()
    assert places(cluster)[1] == ("paused", "load")
    cluster.step()
    assert places(cluster) == [("paused", "distribute")] * 2


@cpu_only
def test_a_pause_is_no_part_of_a_stages_time(start):
    cluster = start("""
        import time
        began = time.monotonic()
        with nbdist.stage("data"):
            breakpoint()
        whole = time.monotonic() - began
    """)
    cluster.resume()
    cluster.wait_for(lambda state: state.status == "paused")  # a rank may come late
    cluster.eval("time.sleep(0.3)")
    cluster.resume()
    seconds = handle_for(cluster).state.ranks[0].stages[-1].seconds
    assert seconds <= cluster.eval("whole")[0] - 0.3


def test_a_pause_outlasts_the_groups_timeout(start):
    cluster = start(
        RANK_0_FIRST.replace(
            "(backend)", '(backend, timeout=__import__("datetime").timedelta(seconds=3))'
        )
    )
    cluster.step("load")
    paused_at = cluster.state.now
    cluster.wait_for(lambda state: state.now > paused_at + 4)
    cluster.resume()
    assert (cluster.state.status, cluster.why().outcome) == ("finished", "ok")


def test_a_pause_in_training_lands_on_one_step_and_can_be_continued(start):
    cluster = start(TRAINING, 10**9, nproc=3)
    cluster.resume(wait=False)
    cluster.wait_for(lambda state: state.ranks[0].step > 20)
    cluster.interrupt()
    (step,) = set(cluster.eval("step"))
    assert [rank.pause.reason for rank in cluster.state.ranks] == ["step"] * 3
    cluster.resume(until_step=step + 3)
    assert cluster.eval("step") == [step + 2] * 3


@cpu_only
def test_a_pause_reaches_a_rank_that_sleeps(start):
    cluster = start("""
        marker = rank
        time.sleep(1000)
    """)
    cluster.resume(wait=False)
    cluster.wait_for(lambda state: all(r.where and "sleep" in r.where.code for r in state.ranks))
    cluster.interrupt()
    assert cluster.state.status == "paused"
    assert cluster.eval("marker") == [0, 1]


@cpu_only
def test_bad_calls_leave_the_ranks_where_they_are(start):
    cluster = start(TRAINING, 2)
    cluster.step("first_backward")
    for call, message in [
        (lambda: cluster.step("frist_forward"), "did you mean first_forward"),
        (lambda: cluster.restart("nope"), "no stage 'nope'"),
        (lambda: cluster.step("first_forward"), "past first_forward"),
        (lambda: cluster.eval("1", [2]), "no rank 2; this run has ranks 0-1"),
    ]:
        with pytest.raises(nbdist.NbdistError, match=message):
            call()
    assert places(cluster) == [("paused", "first_backward")] * 2


def test_a_pause_keeps_no_tensor_alive(start):
    cluster = start(
        """
        import weakref
        def main():
            model = nn.Linear(4, 2).to(device)
            optimizer = torch.optim.SGD(model.parameters())
            for step in range(3):
                output = model(torch.ones(4, device=device))
                first = weakref.ref(output) if step == 0 else first
                output.sum().backward()
                optimizer.step()
            print("kept:", first() is not None)
        main()
        """,
        nproc=1,
    )
    cluster.step("first_forward")
    cluster.eval("output.shape")
    cluster.resume()
    assert cluster.state.ranks[0].output.lines() == ["kept: False"]
