"""A job that starts its own workers gets the same verdicts on gloo and on NCCL.

It keeps its own timeouts, so on NCCL torch's watchdog ends ranks as it would without nbdist.
"""

import contextlib
import subprocess
import sys
import textwrap

import psutil
import pytest

import nbdist
from nbdist.api.cluster import core_of
from tests.support import BIN, CHOOSE_DEVICE, marked_line, need_gpus, write_script
from tests.system.multinode.drills import PATIENCE, until

pytestmark = pytest.mark.nccl

JOB = f"""
import os, sys, threading
from datetime import timedelta
import torch
import torch.distributed as dist

def train(rank, fault, device):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(8, 2).to(device))
    optimizer = torch.optim.SGD(model.parameters())
    for step in range(4):
        due = fault if (rank, step) == (1, 2) else None
        if due in ("raises", "cleans up"):
            raise KeyError("labels")  # <- raises
        if due == "leaves":  # <- leaves
            break
        if due == "sleeps":
            threading.Event().wait()  # <- sleeps
        if fault == "sleeps" and step == 2:
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=3))
        if due == "aborts":
            os.abort()
        token = 8 if due == "indexes" else (rank + 2 * step) % 8
        forward = model.module if fault == "bypasses" else model
        loss = forward(torch.tensor([token], device=device)).sum()
        loss.backward()
        optimizer.step()
        loss.item()
    dist.barrier()

def work(rank, file, fault):
    os.environ["LOCAL_RANK"] = str(rank)
{textwrap.indent(CHOOSE_DEVICE, "    ")}
    dist.init_process_group(backend, init_method="file://" + file, rank=rank, world_size=2)
    try:
        train(rank, fault, device)
    finally:
        if fault in ("cleans up", "none"):
            dist.destroy_process_group()

torch.multiprocessing.start_processes(work, sys.argv[1:], 2, start_method="fork")
"""


@pytest.fixture
def script(tmp_path):
    return write_script(tmp_path, JOB)


@pytest.fixture
def watched(script, device, tmp_path, monkeypatch):
    """Starts the job with a fault, and gives the cluster that watches it and its process."""
    need_gpus(device, 2, shared=False)  # nbdist does not start these ranks
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "100")  # or an abort takes a minute
    if device == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    @contextlib.contextmanager
    def watched(fault, **options):
        command = [
            BIN / "nbdist",
            "attach",
            "--",
            sys.executable,
            script,
            tmp_path / "store",
            fault,
        ]
        with core_of(nbdist.watch(**options)) as cluster, subprocess.Popen(command) as job:
            try:
                yield cluster, job
            finally:
                end_with_children(job)

    return watched


def end_with_children(job):
    if job.poll() is None:
        for child in psutil.Process(job.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        job.kill()


def verdict_at_the_end(cluster, job):
    job.wait(PATIENCE)
    until(cluster, lambda state: len(state.ranks) == 2 and all(rank.exit for rank in state.ranks))
    return cluster.why()


@pytest.mark.exhaustive
def test_a_healthy_job_is_not_accused(watched, device):
    with watched("none") as (cluster, job):
        verdict = verdict_at_the_end(cluster, job)
        assert (job.returncode, verdict.outcome, cluster.state.notices) == (0, "ok", []), verdict
        assert cluster.state.device == device


@pytest.mark.exhaustive
def test_a_crash_is_told_from_its_victim(watched, script):
    with watched("raises") as (cluster, job):
        verdict = verdict_at_the_end(cluster, job)
    assert (verdict.outcome, verdict.cause, verdict.ranks) == ("failed", "user-error", [1]), verdict
    assert (verdict.location.line, verdict.also) == (marked_line(script, "# <- raises"), [])


def test_a_crash_shows_through_destroy_process_group(watched, script):
    with watched("cleans up") as (cluster, _):
        until(cluster, lambda state: state.verdict and state.verdict.cause == "user-error")
        verdict = cluster.why()
    assert (verdict.ranks, verdict.location.line) == ([1], marked_line(script, "# <- raises"))


@pytest.mark.exhaustive
def test_a_bad_index_is_named_if_the_watchdog_lets_it_reach_python(watched, monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_RETHROW_CUDA_ERRORS", "0")
    with watched("indexes") as (cluster, job):
        verdict = verdict_at_the_end(cluster, job)
    assert (verdict.cause, verdict.ranks) == ("index-out-of-range", [1]), verdict
    assert "%dist_restart" not in " ".join(verdict.fixes)


@pytest.mark.exhaustive
def test_an_abort_out_of_the_blue_is_the_ranks_own(watched, device):
    with watched("aborts") as (cluster, job):
        verdict = verdict_at_the_end(cluster, job)
    assert (verdict.cause, verdict.ranks) == ("native-crash", [1]), verdict
    assert ("TORCH_NCCL_RETHROW_CUDA_ERRORS=0" in " ".join(verdict.fixes)) == (device == "cuda")


def test_a_hang_is_named_while_it_lasts(watched, script):
    with watched("leaves") as (cluster, job):
        until(cluster, lambda state: state.status == "hung")
        verdict = cluster.why()
        assert job.poll() is None
    assert (verdict.cause, verdict.ranks) == ("collective-mismatch", [1]), verdict
    assert verdict.location.line == marked_line(script, "# <- leaves")


def test_the_rank_that_times_out_is_the_victim(watched, script):
    with watched("sleeps") as (cluster, job):
        verdict = verdict_at_the_end(cluster, job)
    assert (verdict.cause, verdict.ranks) == ("collective-timeout", [1]), verdict
    assert verdict.location.line == marked_line(script, "# <- sleeps")


@pytest.mark.exhaustive
def test_a_silent_fault_is_found(watched):
    with watched("bypasses") as (cluster, job):
        verdict = verdict_at_the_end(cluster, job)
    assert (job.returncode, verdict.cause) == (0, "replicas-diverged")


@pytest.mark.exhaustive
def test_held_processes_are_stepped_and_keep_their_failed_frame(watched):
    with watched("raises", nproc=2, hold=True) as (cluster, job):
        cluster.step("distribute")  # before any has joined
        until(cluster, lambda state: all(r.completed[-1:] == ["distribute"] for r in state.ranks))
        assert cluster.eval("rank") == [0, 1]
        cluster.resume()
        assert cluster.why().ranks == [1]
        assert (cluster.eval("step", [1]), job.poll()) == ([2], None)
        cluster.stop()
        assert job.wait(PATIENCE) == 1
