"""Who is blamed when ranks fail in different ways, and that nobody is when nothing is wrong."""

import textwrap

import pytest

from nbdist.protocol.evidence import RankSettings
from tests.integration.faults.catalogue import SCRIPTS
from tests.support import (
    CHOOSE_DEVICE,
    TORCH_FROM_2_16,
    cpu_only,
    marked_line,
    relaunch,
    rerun,
    write_script,
)

HEADER = f"""\
import os, signal, traceback
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
rank = int(os.environ["RANK"])
{CHOOSE_DEVICE}"""


def first_failure(cluster, script):
    """For scripts in which some rank never comes to rest."""
    relaunch(cluster, script, wait=False)
    cluster.resume()
    return cluster.why()


def script_of(folder, body):
    return write_script(folder, HEADER + textwrap.dedent(body))


def test_a_victim_that_reports_first_is_not_blamed(cluster, device):
    script = SCRIPTS / "victim_reports_first.py"
    verdict = first_failure(cluster, script)
    # NCCL tells a rank nothing of a peer that has left, so there the victim waits.
    assert cluster.state.failed_ranks == {"cpu": [0], "cuda": []}[device]
    assert (verdict.cause, verdict.ranks) == ("user-error", [1])
    assert verdict.location.line == marked_line(script)


@cpu_only  # NCCL has no monitored_barrier
def test_the_rank_that_times_out_is_the_victim_of_the_late_one(cluster):
    verdict = first_failure(cluster, SCRIPTS / "slow_at_monitored_barrier.py")
    assert (verdict.cause, verdict.ranks) == ("collective-timeout", [1])


@cpu_only  # only gloo wakes rank 0 from its barrier
def test_a_second_error_goes_in_also(cluster):
    verdict = rerun(cluster, SCRIPTS / "two_errors.py")
    (other,) = verdict.also
    assert (verdict.ranks, other.ranks) == ([1], [0])
    assert "KeyError" in verdict.summary
    assert "ValueError" in other.summary


@cpu_only
def test_a_syntax_error_has_its_line(cluster, tmp_path):
    verdict = rerun(cluster, write_script(tmp_path, "x = 1\ndef main(:\n    pass\n"))
    assert (verdict.cause, sorted(verdict.ranks)) == ("user-error", [0, 1])
    assert (verdict.stage, verdict.location.line) == ("startup", 2)


def test_a_rank_whose_worker_crashed_can_still_be_asked(cluster):
    rerun(cluster, SCRIPTS / "worker_crash.py")
    assert cluster.eval("rank", ranks=[1]) == [1]


@pytest.mark.exhaustive
def test_an_ordinary_error_inside_fsdp_is_not_called_a_sharded_weight(cluster, tmp_path):
    body = """
        from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
        dist.init_process_group(backend)
        net = nn.Sequential(nn.Linear(4, 4))
        model = FSDP(net, device_id=device, use_orig_params=True)
        with FSDP.summon_full_params(model):
            net(torch.ones(2, 5, device=device))
    """
    assert rerun(cluster, script_of(tmp_path, body)).cause == "user-error"


@cpu_only
def test_secrets_in_variables_stay_on_the_rank(cluster, tmp_path):
    body = """
        os.environ["NCCL_PLUGIN_TOKEN"] = f"swordfish-{rank}"
        dist.init_process_group(backend)
    """
    rerun(cluster, script_of(tmp_path, body))
    (note,) = cluster.state.ranks[0].noted(RankSettings)
    assert note.values["NCCL_PLUGIN_TOKEN"] == "***"


ASSERTS = """
    torch.ones(1, device=device)[torch.tensor([1], device=device)]
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        del kept
"""


@pytest.mark.gpu(count=2)
def test_a_rank_that_aborts_after_a_device_side_assert_gets_the_same_advice(cluster_on, tmp_path):
    pins = 'kept = torch.ones(1, device=device).to("cpu", non_blocking=True)'
    verdict = rerun(cluster_on("cuda"), script_of(tmp_path, pins + textwrap.dedent(ASSERTS)))
    assert verdict.cause == "index-out-of-range", verdict
    assert ("SIGABRT" in verdict.summary) != TORCH_FROM_2_16, verdict  # which raises instead
    assert "--env CUDA_LAUNCH_BLOCKING=1" in verdict.fixes[0]


@pytest.mark.gpu(count=2)
def test_our_own_readings_never_make_it_abort(cluster_on, tmp_path):
    reads = """
        from nbdist.rank.silent.async_reader import AsyncReader
        kept = AsyncReader()
        kept.take([torch.ones((), device=device)], print)
    """
    cluster = cluster_on("cuda")
    rerun(cluster, script_of(tmp_path, textwrap.dedent(reads) + textwrap.dedent(ASSERTS)))
    assert cluster.eval("'AsyncReader' in globals() and 'kept' not in globals()") == [True, True]


HEALTHY = {
    "another name of this machine": """
        os.environ["MASTER_ADDR"] = "127.0.0.2"
        dist.init_process_group(backend)
    """,
    "logging on one rank": """
        os.environ["NCCL_DEBUG"] = "INFO" if rank == 0 else "WARN"
        dist.init_process_group(backend)
    """,
    "a collective in a handler": """
        dist.init_process_group(backend)
        try:
            import optional_extra
        except ImportError:
            traceback.print_exc()
            dist.barrier()
    """,
    "a handled signal": """
        dist.init_process_group(backend)
        signal.signal(signal.SIGTERM, lambda *_: None)
        os.kill(os.getpid(), signal.SIGTERM)
    """,
    "a model for each group": """
        dist.init_process_group(backend)
        groups = [dist.new_group([member]) for member in (0, 1)]
        DistributedDataParallel(nn.Linear(2, 2 + rank).to(device), process_group=groups[rank])
    """,
    "one model under two sets of names": """
        dist.init_process_group(backend)
        DistributedDataParallel(nn.ModuleDict({f"layer{rank}": nn.Linear(2, 2)}).to(device))
    """,
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("body", HEALTHY.values(), ids=HEALTHY)
def test_a_healthy_look_alike_is_not_accused(cluster, tmp_path, body):
    verdict = rerun(cluster, script_of(tmp_path, body))
    assert (verdict.outcome, cluster.state.status) == ("ok", "finished"), verdict
