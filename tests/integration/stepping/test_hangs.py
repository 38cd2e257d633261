"""Real hangs and mismatches. Each script runs broken, and then with the suggested fix applied."""

import pytest

import nbdist
from tests.replay import replayed
from tests.support import marked_line

START = """
from datetime import timedelta
fixed = "fixed" in sys.argv
dist.init_process_group(backend)
t = torch.ones(4, device=device)
"""
DDP_START = """
model = DDP(nn.Linear(4, 2).to(device))
optimizer = torch.optim.SGD(model.parameters())
torch.manual_seed(rank)
"""

# name: ranks, outcome, culprits, stage, words of the verdict, script
CASES = {
    "another collective": (
        *(3, "hung", [1], "after_init_process_group", "barrier"),
        """
if rank == 1 and not fixed:
    dist.barrier()  # <- here
dist.all_reduce(t)
""",
    ),
    "a wait that is called under another name": (
        *(3, "hung", [1], "after_init_process_group", "barrier"),
        """
if rank == 1 and not fixed:
    dist.barrier()  # <- here
work = dist.all_reduce(t, async_op=True)
finish = [work.wait, work.get_future().wait][rank // 2]
finish()
""",
    ),
    "a tie goes to the rank that left the loop": (
        *(2, "hung", [1], "after_init_process_group", "barrier"),
        """
for step in range(5 if fixed else 5 - 2 * rank):
    dist.all_reduce(t)
dist.barrier()  # <- here
""",
    ),
    "a tie goes to the branch on the rank": (
        *(2, "hung", [0], "after_init_process_group", "out of its `if`"),
        """
def log():
    dist.all_reduce(t)
if fixed or rank == 0:  # <- here
    log()
dist.barrier()
""",
    ),
    "a tie goes to the branch on the rank, under another name": (
        *(2, "hung", [0], "after_init_process_group", "out of its `if`"),
        """
me, everyone = dist.get_rank(), dist.get_world_size()
master_process = me == 0
launched = int(os.environ.get("RANK", -1)) != -1
if fixed or master_process:
    dist.all_reduce(t)  # <- here
if launched:
    dist.barrier()
""",
    ),
    "a tie goes to the rank that skipped a call of the loop": (
        *(2, "hung", [1], "after_init_process_group", "broadcast"),
        """
for wanted in (True, True, fixed or not rank):
    if wanted:
        dist.all_reduce(t)
    dist.broadcast(t, 0)  # <- here
""",
    ),
    "a tie goes to the rank that ends a later epoch early": (
        *(2, "hung", [1], "training", "model.join()"),
        DDP_START
        + """
for steps in (4, 4 if fixed else 4 - rank):
    for step in range(steps):
        model(torch.randn(3, 4, device=device)).sum().backward()
        optimizer.step()
    dist.barrier()  # <- here
""",
    ),
    "a tie goes to the rank that stopped sending": (
        *(2, "hung", [0], "after_init_process_group", "recv from rank 0"),
        """
for step in range(3 if fixed else 2 + rank):
    dist.recv(t, 0) if rank else dist.send(t, 1)
dist.barrier()  # <- here
""",
    ),
    "a rank has finished": (
        *(3, "hung", [2], "after_init_process_group", "finished without joining"),
        """
if rank == 2 and not fixed:
    sys.exit(0)  # <- here
dist.all_reduce(t)
""",
    ),
    "uneven batches under DDP": (
        *(2, "hung", [1], "training", "model.join()"),
        DDP_START
        + """
with model.join(enable=fixed):
    for step in range(4 - rank):
        model(torch.randn(3, 4, device=device)).sum().backward()
        optimizer.step()
dist.barrier()  # <- here
""",
    ),
    "only rank 0 evaluates the wrapped model": (
        *(2, "hung", [0], "first_forward", "model.module"),
        """
model = DDP(nn.BatchNorm1d(4).to(device))
if rank == 0:
    (model.module if fixed else model)(torch.randn(3, 4, device=device))  # <- here
dist.barrier()
""",
    ),
    "subgroups in opposite orders": (
        *(3, "hung", [0, 1], "after_init_process_group", "wait for each other"),
        """
groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
for group in groups[:: 1 if fixed else (1, -1, 1)[rank]]:
    dist.all_reduce(t, group=group)  # <- here
dist.barrier()
""",
    ),
    "a rank skips its subgroup's call, which the other subgroup makes": (
        *(4, "hung", [3], "after_init_process_group", "wait for each other"),
        """
groups = [dist.new_group([0, 1]), dist.new_group([2, 3])]
if fixed or rank < 3:
    dist.all_reduce(t, group=groups[rank // 2])
dist.barrier()  # <- here
""",
    ),
    "one member skips its subgroup's call, and goes where the other ranks are": (
        *(4, "hung", [1], "after_init_process_group", "Rank 1 skipped all_reduce"),
        """
group = dist.new_group([0, 1, 2])
for step in range(4):
    if rank < 3 and (fixed or (rank, step) != (1, 2)):
        dist.all_reduce(t, group=group)
    dist.barrier()  # <- here
""",
    ),
    "a rank calls its subgroup once more than the others": (
        *(4, "hung", [2], "after_init_process_group", "wait for each other"),
        """
groups = [dist.new_group([0, 1]), dist.new_group([2, 3])]
for step in range(1 if fixed else (1, 1, 2, 1)[rank]):
    dist.all_reduce(t, group=groups[rank // 2])  # <- here
dist.barrier()
""",
    ),
    "a rank skips a batch whose error it caught": (
        *(2, "hung", [1], "training", "ValueError: could not convert string to float: 'n/a'"),
        DDP_START
        + """
def train_step(text):
    try:
        model(torch.randn(3, 4, device=device) * float(text)).sum().backward()
    except Exception:
        print("skipped")
for text in ("1", "n/a" if rank and not fixed else "2", "3"):
    train_step(text)
    optimizer.step()
dist.barrier()  # <- here
""",
    ),
    "an error that every rank caught explains nothing": (
        *(2, "hung", [1], "after_init_process_group", "finished without joining"),
        """
try:
    import optional_extra
except Exception:
    print("going without")
if rank == 1 and not fixed:
    sys.exit(0)  # <- here
dist.all_reduce(t)
""",
    ),
    "a member skips new_group": (
        *(2, "hung", [0], "after_init_process_group", "new_group"),
        """
if fixed or rank == 0:
    dist.new_group([0, 1], backend="gloo")  # <- here
dist.barrier()
""",
    ),
    "a ring of recvs": (
        *(3, "hung", [0, 1, 2], "after_init_process_group", "batch_isend_irecv"),
        """
if fixed:
    send = dist.P2POp(dist.isend, t.clone(), (rank + 1) % 3)
    for work in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, t, (rank - 1) % 3)]):
        work.wait()
else:
    dist.recv(t, (rank - 1) % 3)  # <- here
    dist.send(t, (rank + 1) % 3)
""",
    ),
    "shapes, on which gloo aborts": (
        *(3, "failed", [2], "after_init_process_group", "[4096]"),
        """
import glob
# A rank that is still in init, or in a barrier, when its peer aborts would never make its call.
open(f"{__file__}.ready{rank}", "w").close()
while len(glob.glob(f"{__file__}.ready*")) < 3: time.sleep(0.01)
size = 4096 if rank == 2 and not fixed else 8
dist.all_reduce(torch.ones(size, device=device))  # <- here
""",
    ),
    "dtypes of one width": (
        *(3, "suspect", [0], "after_init_process_group", "int32"),
        """
dist.all_reduce(t.int() if rank == 0 and not fixed else t)  # <- here
""",
    ),
    "reduce operations": (
        *(3, "suspect", [1], "after_init_process_group", "MAX"),
        """
op = dist.ReduceOp.MAX if rank == 1 and not fixed else dist.ReduceOp.SUM
dist.all_reduce(t, op)  # <- here
""",
    ),
    "roots": (
        *(2, "hung", [0, 1], "after_init_process_group", "different roots"),
        """
dist.broadcast(t, src=0 if fixed else 1 - rank)  # <- here
""",
    ),
}


def verdict_of(cluster):
    cluster.resume()
    return cluster.why()


@pytest.mark.parametrize("name", CASES)
def test_a_mismatch_is_named_and_its_fix_works(start, shared_cluster, device, name):
    nproc, outcome, culprits, stage, words, source = CASES[name]
    if device == "cuda" and outcome == "failed":
        outcome = "hung"  # NCCL does not check the sizes
    with replayed(shared_cluster):
        cluster = start(START + source, nproc=nproc)
        cluster.resume()
        cluster.wait_for(lambda state: state.verdict and state.verdict.ranks == culprits, 10)
    verdict = cluster.why()
    assert (verdict.outcome, verdict.cause) == (outcome, "collective-mismatch")
    assert (verdict.ranks, verdict.stage, verdict.confidence) == (culprits, stage, "proven")
    assert verdict.location.line == marked_line(cluster.spec.program.target)
    assert words in " ".join([verdict.summary, *verdict.evidence, *verdict.fixes])
    assert verdict_of(start(START + source, "fixed", nproc=nproc)).outcome == "ok"


def test_polling_for_a_file_is_not_blamed_for_a_later_hang(start):
    source = """
store, flag = dist.distributed_c10d._get_default_store(), f"{__file__}.ready"
if rank == 0:
    store.wait(["looked"])
    open(flag, "w").close()
    store.set("written", "")
while not os.path.exists(flag):
    store.set("looked", "")
    store.wait(["written"])
if rank == 1:
    dist.barrier()
dist.all_reduce(t)
"""
    assert verdict_of(start(START + source)).cause == "collective-mismatch"


def test_a_rank_that_never_reaches_init(start):
    verdict = verdict_of(start("if rank == 0: dist.init_process_group(backend); dist.barrier()"))
    assert (verdict.outcome, verdict.cause, verdict.ranks) == ("hung", "rendezvous-failed", [1])


SLOW = """
if rank == 1:
    while not os.path.exists(sys.argv[1]): time.sleep(0.05)  # <- here
dist.barrier()
"""


def test_a_slow_rank_is_waited_for_and_nothing_is_ended(start, tmp_path):
    cluster = start(START + SLOW, tmp_path / "go", nproc=3)
    cluster.resume(wait=False)
    cluster.wait_for(lambda state: state.waiting == {0, 2} and state.waits[0].seconds > 2)
    assert (cluster.state.status, cluster.state.waits[0].missing) == ("running", (1,))
    (tmp_path / "go").touch()
    cluster.wait()
    assert (cluster.state.status, cluster.why().outcome) == ("finished", "ok")


@pytest.mark.parametrize("own_timeout", [True, False])
def test_a_wait_that_outlasts_a_timeout_blames_the_slow_rank(start, tmp_path, own_timeout):
    source = START + "barrier = dist.new_group(timeout=timedelta(seconds=float(sys.argv[2])))"
    source += SLOW.replace("barrier()", "barrier(barrier)")
    timeout, options = (2, {}) if own_timeout else (600, {"hang_timeout": 2})
    cluster = start(source, tmp_path / "go", timeout, **options)
    cluster.resume(wait=False)
    # A wait for a rank that starts late is overdue too.
    cluster.wait_for(
        lambda state: state.status == "hung" and any(w.call.op == "barrier" for w in state.waits)
    )
    verdict = cluster.why()
    assert (verdict.outcome, verdict.cause, verdict.ranks) == ("hung", "collective-timeout", [1])
    assert verdict.location.line == marked_line(cluster.spec.program.target)
    assert ("under torchrun" in verdict.summary) == own_timeout


HEALTHY = {
    "asynchronous calls in opposite orders": """
groups = [dist.new_group(), dist.new_group()]
for group in groups:
    dist.barrier(group)  # NCCL connects in a group's first call, which blocks
groups = groups[:: 1 - 2 * rank]
first = dist.all_reduce(t, group=groups[0], async_op=True)
time.sleep(1.5)
dist.all_reduce(t.clone(), group=groups[1])
first.wait()
""",
    "one collective from two lines, in shapes that pair": """
if rank == 0:
    dist.all_reduce(torch.ones(2, 2, device=device))
else:
    dist.all_reduce(torch.ones(4, device=device))
dist.all_gather_object([None, None], "x" * 100 * rank)
received, sent = torch.ones(2 + 2 * rank, device=device), torch.ones(3, device=device)
dist.all_to_all_single(received, sent, [1 + rank] * 2, [1, 2])
""",
    "a recv whose timeout is caught, from a rank that has finished": """
dist.barrier()  # or a rank that starts late would outlast the new group's timeout
on_cpu = dist.new_group(backend="gloo", timeout=timedelta(seconds=1.5))
if rank == 0:
    try:
        dist.recv(t.cpu(), 1, group=on_cpu)
    except RuntimeError as error:
        assert "Timed out waiting 1500ms" in str(error)
""",
    "a recv from any rank": """
on_cpu = dist.new_group(backend="gloo")  # NCCL cannot
if rank == 0:
    dist.recv(t.cpu(), group=on_cpu)
else:
    time.sleep(1.5)
    dist.send(t.cpu(), 0, group=on_cpu)
""",
    "a thread that waits while the main one works": """
import threading
side = dist.new_group(backend="gloo")  # on NCCL, the order of the two calls would be a race
waiter = threading.Thread(target=dist.barrier, args=[side])
if rank == 0:
    waiter.start()
    time.sleep(1.5)
dist.all_reduce(t)
waiter.join() if rank == 0 else dist.barrier(side)
""",
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_look_alike_is_not_accused(start, name):
    cluster = start(START + HEALTHY[name])
    assert (verdict_of(cluster).outcome, cluster.state.status) == ("ok", "finished")


SUM = "total = torch.tensor(rank + 1, device=device); dist.all_reduce(total); total"


@pytest.mark.nccl
def test_an_interrupt_frees_a_hung_script_for_inspection_only(start, shared_cluster):
    with replayed(shared_cluster):
        cluster = start(START + CASES["uneven batches under DDP"][-1])
        hang = verdict_of(cluster)
        assert (hang.outcome, hang.freed) == ("hung", False)
        since = [rank.blocked_since for rank in cluster.state.ranks]
        cluster.stacks()
        assert cluster.eval("step") == [3, 2]
        assert [rank.blocked_since for rank in cluster.state.ranks] == since
        cluster.interrupt()
    kept = cluster.why()
    assert (kept.outcome, kept.summary, kept.freed) == ("hung", hang.summary, True)
    assert cluster.state.status == "paused"
    assert cluster.eval("step") == [3, 2]
    assert cluster.eval(SUM) == [3, 3]
    first, second = cluster.eval("""
optimizer.zero_grad()
model(torch.full((1, 4), rank * 2.0, device=device)).sum().backward()
model.module.weight.grad.tolist()
""")
    assert first == second == [[1.0] * 4] * 2
    with pytest.raises(nbdist.NbdistError, match="inspected but not continued"):
        cluster.step()


@pytest.mark.exhaustive
def test_a_rank_that_hears_of_the_interrupt_late_is_freed_and_has_not_failed(start):
    late = """
import time
from nbdist.rank.core.pausing import PauseController
usual = PauseController.break_in
def break_in(*args, **kwargs):
    time.sleep(0.3 * rank)
    usual(*args, **kwargs)
PauseController.break_in = break_in
"""
    cluster = start(START + late + CASES["uneven batches under DDP"][-1])
    assert verdict_of(cluster).outcome == "hung"
    cluster.interrupt()
    assert (cluster.why().outcome, cluster.why().freed) == ("hung", True), cluster.why()
    assert cluster.eval(SUM) == [3, 3]


@pytest.mark.nccl
def test_a_stuck_cell_is_freed_twice_and_the_script_goes_on(start):
    source = """
from torch.distributed.fsdp import fully_shard
model = fully_shard(nn.Linear(4, 2).to(device))
pair = dist.new_group([0, 1])
dist.all_reduce(t, group=pair)
model(t + rank).square().sum().backward()
dist.barrier(pair)
"""
    cluster = start(START + source)
    cluster.step("first_forward")
    for stuck in ("dist.all_reduce(t * 100); t.tolist()", "dist.barrier(pair)"):
        assert cluster.execute(stuck, [0]).pending == {0}
        assert cluster.why().cause == "collective-mismatch"
        with pytest.raises(nbdist.NbdistError, match="still in an earlier cell"):
            cluster.eval("1")
        cluster.interrupt()
        assert cluster.eval(SUM) == [3, 3]
    assert verdict_of(cluster).outcome == "ok"


def test_a_call_left_behind_by_a_cell_never_pairs_with_a_later_one(start):
    cluster = start(START + "dist.barrier()")
    cluster.resume()
    for rank in (0, 1):
        assert not cluster.execute("stale = dist.all_reduce(t, async_op=True)", [rank]).pending
        assert cluster.eval(SUM) == [3, 3]


def test_recovery_with_a_dead_rank_says_so_and_offers_a_restart(start):
    source = """
dist.barrier()  # or rank 2 may die while the others are still connecting to it
if rank == 2:
    os.abort()
dist.recv(t, 1 - rank)
"""
    cluster = start(START + source, nproc=3)
    cluster.resume()
    cluster.wait_for(lambda state: state.waiting == {0, 1})
    with pytest.raises(
        nbdist.NbdistError, match=r"rank 2 is gone.*%dist_restart init_process_group"
    ):
        cluster.interrupt()
    assert cluster.eval("rank", [0, 1]) == [0, 1]
