"""Every hang on NCCL gets a verdict, wherever Python has got to."""

import pytest

import nbdist
from nbdist.rank.introspect.signatures import OPERATORS
from tests.integration.nccl.support import AS_IT_IS, ON_BOTH_BACKENDS, outcome_of, switch

pytestmark = ON_BOTH_BACKENDS

DESTROY = [AS_IT_IS, switch("SIMGPU_DESTROY_WAITS=0")]
LEAVES_EARLY = """
total = connect()
try:
    for step in range(3):
        if step == 2 and rank == 1:  {mark}
            {leave}
        dist.all_reduce(total)
        total.item()
finally:
    dist.destroy_process_group()
"""


@pytest.mark.parametrize("switches", DESTROY)
def test_an_error_is_not_hidden_by_destroy_process_group(run, switches):
    source = LEAVES_EARLY.format(leave="raise ValueError('a bad batch')  # <- here", mark="")
    cluster = run(source, switches=switches)
    assert outcome_of(cluster) == ("failed", "user-error", [1])
    assert "a bad batch" in cluster.why().summary
    assert cluster.eval("step") == [2, 2]


@pytest.mark.parametrize("switches", DESTROY)
def test_a_rank_that_destroys_its_group_early_is_the_culprit(run, switches):
    cluster = run(LEAVES_EARLY.format(leave="break", mark="# <- here"), switches=switches)
    assert outcome_of(cluster) == ("hung", "collective-mismatch", [1])
    assert "rank 1 leaves the loop" in cluster.why().summary
    assert "called destroy_process_group without joining all_reduce" in cluster.why().evidence[0]
    cluster.interrupt()
    assert cluster.eval("step") == [2, 2]


HEALTHY = {
    "the script gives the store another name": """
os.environ["MASTER_ADDR"] = "localhost"
connect()
assert os.environ["MASTER_ADDR"] == "localhost"
""",
    "only one rank destroys its group": """
connect()
if rank == 0:
    dist.destroy_process_group()
""",
    "a late rank destroys its group, and both make another": """
connect()
time.sleep(3 * rank)
dist.destroy_process_group()
assert connect().item() == 2
""",
    "a subgroup is destroyed in mid-run": """
total = connect(device_id=device)
group = dist.new_group([0, 1])
dist.all_reduce(total, group=group)
dist.destroy_process_group(group)
dist.all_reduce(total)
assert total.item() == 8
""",
    "every rank sleeps for longer than the timeout": """
total = connect(timeout=timedelta(seconds=600))
dist.all_reduce(total, async_op=True).wait()
time.sleep(6)
""",
    "the GIL is held while a peer waits": """
import ctypes
total = connect()
if rank == 1:
    ctypes.PyDLL(None).sleep(1)
dist.all_reduce(total)
total.item()
ctypes.PyDLL(None).sleep(5 * rank)
""",
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_finishes(run, name):
    options = {"hang_timeout": 4} if "timeout" in name else {}
    cluster = run(HEALTHY[name], **options)
    assert (cluster.state.status, cluster.why().outcome) == ("finished", "ok")


ALONE = """
total = connect()
free, _ = torch.cuda.mem_get_info()
torch.empty(free // 2, dtype=torch.uint8, device=device)  # which stays in the allocator's cache
if rank == 0:
    dist.all_reduce(total{options})  # <- here
    {wait}
"""
# It fits only once the cache is emptied, and cudaFree waits for the GPU.
ALLOCATE = "torch.empty(free * 3 // 4, dtype=torch.uint8, device=device)"
WAITS = {
    "torch.save": ("", "torch.save(total, io.BytesIO())"),
    "an allocation": ("", ALLOCATE),
    "an allocation beside an asynchronous call": (", async_op=True", ALLOCATE),
    "empty_cache": ("", "torch.cuda.empty_cache()"),
    "synchronize": (", async_op=True", "torch.cuda.synchronize()"),
    "destroy_process_group": ("", "dist.destroy_process_group()"),
    "a sleep": ("", "time.sleep(1000)"),
    "the end of the script": ("", "pass"),
}


@pytest.mark.parametrize("name", WAITS)
def test_a_rank_is_diagnosed_and_answers_whatever_it_waits_in(run, name):
    options, wait = WAITS[name]
    cluster = run(ALONE.format(options=options, wait=wait) + "else:\n    time.sleep(0.5)")
    verdict = cluster.why()
    assert (verdict.outcome, verdict.cause) == ("hung", "collective-mismatch")
    assert "all_reduce #2 at train.py" in verdict.summary
    assert cluster.eval("rank") == [0, 1]


def test_the_node_answers_for_a_rank_that_waits_with_the_gil(run):
    wait = "import ctypes; ctypes.PyDLL(None).cudaDeviceSynchronize()"
    cluster = run(ALONE.format(options="", wait=wait))
    verdict = cluster.why()
    assert (verdict.outcome, verdict.cause) == ("hung", "collective-mismatch")
    assert "all_reduce #2 at train.py" in verdict.summary
    assert cluster.stacks()[0][0].frames[-1].code == wait
    for ask in (lambda: cluster.eval("rank"), cluster.interrupt):
        with pytest.raises(nbdist.NbdistError, match=r"Rank 0 waits .* holds the GIL"):
            ask()
    assert cluster.eval("rank", [1]) == [1]


def test_the_first_stuck_call_is_named_when_python_is_hundreds_of_calls_ahead(run):
    cluster = run("""
        total = connect()
        if rank == 0:
            dist.broadcast(total, 1)  # <- here
        for _ in range(600):
            dist.all_reduce(total)
        total.item()
    """)
    assert outcome_of(cluster) == ("hung", "collective-mismatch", [0])


def test_asynchronous_calls_that_are_awaited_in_opposite_orders_deadlock(run):
    cluster = run("""
        total = connect(device_id=device)
        for group in [dist.new_group(), dist.new_group()][:: 1 - 2 * rank]:
            dist.all_reduce(total, group=group, async_op=True).wait()  # <- here
        total.item()
    """)
    assert outcome_of(cluster) == ("hung", "collective-mismatch", [0, 1])


@pytest.mark.simulated
@pytest.mark.parametrize(("buffer", "outcome"), [(0, "hung"), (4096, "ok")])
def test_small_sends_in_a_cycle_are_accused_only_if_they_block(run, buffer, outcome):
    source = """
        total = connect()
        for sender in (0, 1):  # the first send of each direction blocks its caller
            dist.send(total, 1 - rank) if rank == sender else dist.recv(total, 1 - rank)
        dist.send(total, 1 - rank)
        dist.recv(total, 1 - rank)
        time.sleep(1)
        total.item()
    """
    assert run(source, switches=[f"SIMGPU_SEND_BUFFER={buffer}"]).why().outcome == outcome


@pytest.mark.parametrize("switches", [AS_IT_IS, switch("SIMGPU_EAGER_ROOT=1")])
def test_a_lone_broadcast_is_named_whether_or_not_its_root_waits(run, switches):
    source = """
        total = connect()
        if rank == 0:
            dist.broadcast(total, 0)
        total.item()
    """
    verdict = run(source, switches=switches).why()
    assert (verdict.outcome, verdict.cause) == (
        "suspect" if switches else "hung",
        "collective-mismatch",
    )
    assert "without joining broadcast #2" in verdict.summary


def test_a_stuck_nccl_call_is_found_behind_a_later_one_on_gloo(run):
    cluster = run("""
        total = connect()
        on_cpu = dist.new_group(backend="gloo")
        if rank == 0:
            dist.all_reduce(total)
        dist.barrier(on_cpu)
        total.item()
    """)
    assert cluster.why().outcome == "hung"
    assert "all_reduce #2" in cluster.why().summary


@pytest.mark.simulated
def test_a_call_that_all_have_joined_is_a_hang_after_the_groups_timeout(run):
    source = """
        total = connect(timeout=timedelta(seconds=2))
        dist.all_reduce(total)
        dist.all_reduce(total)  # <- here
        dist.all_reduce(total)
        total.item()
    """
    cluster = run(source, switches=["SIMGPU_STALL_AFTER=2"])
    assert outcome_of(cluster) == ("hung", "nccl-transport", [])
    assert "all_reduce #3" in cluster.why().summary


@pytest.mark.simulated  # real NCCL may also crash, or give wrong numbers
@pytest.mark.parametrize(("dtype", "outcome"), [("bfloat16", "hung"), ("int32", "suspect")])
def test_different_dtypes_are_a_mismatch_whether_or_not_they_hang(run, dtype, outcome):
    cluster = run(f"""
        connect()
        total = torch.ones(1024, device=device, dtype=torch.{dtype} if rank else torch.float32)
        dist.all_reduce(total)  # <- here
        total.sum().item()
        time.sleep(1.5)
    """)
    assert outcome_of(cluster) == (outcome, "collective-mismatch", [0, 1])
    assert "different dtypes" in cluster.why().summary


def test_a_rank_that_spins_in_init_process_group_is_waiting(run):
    verdict = run("if rank == 0: connect(device_id=device)").why()
    assert (verdict.outcome, verdict.cause, verdict.ranks) == ("hung", "rendezvous-failed", [1])


@pytest.mark.parametrize(
    "call", ["new_group([0, 1])", "new_group([0])", "split_group(split_ranks=[[0], [1]])"]
)
def test_every_rank_is_needed_to_split_a_group(run, call):
    verdict = run(f"connect(device_id=device)\nif rank == 0: dist.{call}").why()
    assert (verdict.outcome, verdict.cause, verdict.ranks) == ("hung", "collective-mismatch", [1])
    assert f"without joining {call.partition('(')[0]}" in verdict.summary


def test_every_collective_of_this_torch_is_recorded(run):
    names = "torch._C._dispatch_get_all_op_names()"
    (operators,) = run("pass").eval(f"[name for name in {names} if name.startswith('c10d::')]", [0])
    assert {name.removeprefix("c10d::") for name in operators} - set(OPERATORS) == {"check_for_nan"}
