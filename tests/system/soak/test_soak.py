"""Launches with random faults at random stages. `make soak` runs 200 of them."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import psutil

from tests.support import launch, write_script

LAUNCHES = int(os.environ.get("NBDIST_SOAK_LAUNCHES", "0"))
PATIENCE = 120
STAGES = [None, "init_process_group", "first_forward", "first_backward", "optimizer_step"]

ENDLESS = """
    import itertools, subprocess, torch, torch.distributed as dist
    subprocess.Popen(["sleep", "1000"])
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters())
    torch.manual_seed(dist.get_rank())
    for step in itertools.count():
        model(torch.randn(3, 4)).tanh().sum().backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        optimizer.step()
        optimizer.zero_grad()
"""

OWNER = """
    import sys, nbdist
    cluster = nbdist.launch([sys.argv[1]], nproc=2, device="cpu")
    cluster.step(sys.argv[2]) if sys.argv[2:] else cluster.eval("0")
    print(flush=True)
    cluster.resume()
"""


def train(cluster, rng):
    """Let it run on, and return at once or some steps later."""
    step = cluster.state.ranks[0].step + rng.choice([0, 0, 5])
    cluster.resume(wait=False)
    assert cluster.wait_for(lambda state: state.ranks[0].step >= step, PATIENCE)


def assert_healthy(cluster):
    cluster.resume(until_step=max(rank.step for rank in cluster.state.ranks) + 3, wait=False)
    assert cluster.wait(PATIENCE)
    assert (cluster.state.status, cluster.why().outcome) == ("paused", "ok")
    assert len(set(cluster.eval("step"))) == 1


def kill_a_rank(cluster, rng):
    rank = rng.choice(cluster.state.ranks)
    train(cluster, rng)
    os.kill(rank.pid, rng.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGSEGV]))
    assert cluster.wait(PATIENCE)
    assert cluster.wait_for(lambda state: not rank.alive, PATIENCE)
    assert (cluster.why().outcome, cluster.why().ranks) == ("failed", [rank.rank])


def stop_a_rank(cluster, rng):
    rank = rng.choice(cluster.state.ranks)
    train(cluster, rng)
    os.kill(rank.pid, signal.SIGSTOP)
    assert cluster.wait_for(lambda state: state.waits, PATIENCE)
    assert {missing for wait in cluster.state.waits for missing in wait.missing} == {rank.rank}
    assert cluster.why().outcome == "ok"
    os.kill(rank.pid, signal.SIGCONT)
    assert cluster.wait_for(lambda state: not state.waits, PATIENCE)
    cluster.interrupt()
    assert_healthy(cluster)


def interrupt(cluster, rng):
    train(cluster, rng)
    cluster.interrupt()
    assert_healthy(cluster)


def click_twice(cluster, rng):
    actions = [cluster.step, cluster.resume, cluster.restart]
    clicks = [threading.Thread(target=rng.choice(actions), kwargs={"wait": False}) for _ in "12"]
    for click in clicks:
        click.start()
    for click in clicks:
        click.join()
    cluster.restart("first_forward")
    assert_healthy(cluster)


def kill_the_node(cluster, rng):
    node = psutil.Process(cluster.state.nodes[0].pid)
    train(cluster, rng)
    family = node.children(recursive=True)
    node.kill()
    assert cluster.wait(PATIENCE)
    assert cluster.wait_for(lambda state: state.stopped, PATIENCE)
    assert cluster.why().outcome == "failed"
    assert_gone(family)


def kill_a_kernel(cluster, rng):
    script = Path(cluster.spec.program.target)
    command = [sys.executable, write_script(script.parent, OWNER, "owner.py"), script]
    with subprocess.Popen(
        [*command, *filter(None, [rng.choice(STAGES)])], stdout=subprocess.PIPE
    ) as owner:
        owner.stdout.readline()
        family = psutil.Process(owner.pid).children(recursive=True)
        owner.kill()
    assert_gone(family)


def assert_gone(processes):
    for process in psutil.wait_procs(processes, timeout=20)[1]:
        with contextlib.suppress(psutil.NoSuchProcess):
            assert process.status() == psutil.STATUS_ZOMBIE, process


FAULTS = [kill_a_rank, stop_a_rank, interrupt, click_twice, kill_a_kernel, kill_the_node]


def test_no_fault_hangs_misleads_or_leaks(tmp_path, monkeypatch):
    rng, me = random.Random(7), psutil.Process()
    faults = [*FAULTS, *rng.choices(FAULTS, [8, 4, 8, 4, 1, 1], k=max(LAUNCHES - len(FAULTS), 6))]
    with tempfile.TemporaryDirectory() as scratch:
        monkeypatch.setenv("TMPDIR", scratch)
        monkeypatch.setattr(tempfile, "tempdir", scratch)
        children, descriptors = set(me.children(recursive=True)), me.num_fds()
        with launch(write_script(tmp_path, ENDLESS), nproc=2) as cluster:
            for number, fault in enumerate(faults):
                print(number, fault.__name__, stage := rng.choice(STAGES))
                cluster.restart(stage)
                fault(cluster, rng)
        assert set(me.children(recursive=True)) <= children
        assert me.num_fds() <= descriptors
        assert list(Path(scratch).glob("nbdist*")) == []
