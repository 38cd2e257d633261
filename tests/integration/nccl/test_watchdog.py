"""torch's watchdog ends no rank, and nbdist reports what it would have."""

import pytest

from tests.integration.nccl.support import ON_BOTH_BACKENDS, outcome_of, outlives_the_watchdog

pytestmark = ON_BOTH_BACKENDS

OVER_A_NETWORK = ["SIMGPU_NETWORK=1"]


def timeout_of_the_wait(cluster):
    """A rank that has just answered a question counts as waiting again with its next report."""
    with cluster.lock:
        assert cluster.wait_for(lambda state: state.waits, 10)
        return cluster.state.groups[cluster.state.waits[0].call.group].timeout


def test_a_rank_outlives_a_device_side_assert_beside_a_collective(run):
    cluster = run("""
        total = connect()
        table = torch.nn.Embedding(4, 2).to(device)
        tokens = torch.tensor([4 * rank], device=device)
        time.sleep(1 - rank)  # or it is a race with the watchdog's poll
        work = dist.all_reduce(total, async_op=True)
        table(tokens).sum().item()
        work.wait()
    """)
    assert outlives_the_watchdog(cluster, 1)
    verdict = cluster.why()
    assert (verdict.outcome, verdict.cause, verdict.ranks) == ("failed", "index-out-of-range", [1])


@pytest.mark.simulated
@pytest.mark.parametrize("steps", [0, 1])
def test_a_rank_outlives_its_peer_whatever_the_script_asks_of_the_watchdog(run, steps):
    source = f"""
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "3"
        total = connect()
        if {steps}:
            train({steps})
        dist.barrier()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)  # <- here
        dist.all_reduce(total)
        total.item()
    """
    cluster = run(source, switches=OVER_A_NETWORK)
    assert outlives_the_watchdog(cluster, 0)
    assert outcome_of(cluster) == ("failed", "external-signal", [1])
    assert not any("ValueError" in line for line in cluster.state.ranks[0].output.lines())
    assert cluster.eval("os.environ['TORCH_NCCL_ASYNC_ERROR_HANDLING']") == ["3"]


@pytest.mark.simulated
def test_an_error_of_nccls_is_reported_at_once(run):
    source = """
        total = connect()
        if rank == 1:
            time.sleep(0.5)
            dist.group.WORLD.abort()
            time.sleep(1000)
        dist.all_reduce(total)  # <- here
        total.item()
    """
    cluster = run(source, switches=OVER_A_NETWORK)
    assert outcome_of(cluster) == ("hung", "nccl-transport", [])
    assert "NCCL reported an error on rank 0" in cluster.why().summary


def test_a_pause_outlasts_a_timeout_that_was_set_later(run):
    cluster = run("""
        total = connect()
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=3))
        dist.group.WORLD.set_timeout(timedelta(seconds=4))
        if rank == 1:
            breakpoint()
        dist.all_reduce(total)
        assert total.item() == 4
    """)
    assert outlives_the_watchdog(cluster, 0, timeout=4)
    assert timeout_of_the_wait(cluster) == 4
    cluster.resume()
    assert (cluster.state.status, cluster.why().outcome) == ("finished", "ok")


def test_a_split_group_outlasts_a_pause_and_keeps_its_timeout(run):
    cluster = run("""
        total = connect(device_id=device)
        group = dist.split_group(split_ranks=[[0, 1]], timeout=timedelta(seconds=4))
        if rank == 1:
            breakpoint()
        dist.all_reduce(total, group=group)
        assert total.item() == 4
    """)
    assert outlives_the_watchdog(cluster, 0, timeout=4)
    assert timeout_of_the_wait(cluster) == 4
    cluster.resume()
    assert (cluster.state.status, cluster.why().outcome) == ("finished", "ok")
