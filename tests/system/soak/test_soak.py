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
import pytest

import nbdist
from nbdist.api.cluster import core_of
from nbdist.cluster.opened import OpenedCore
from nbdist.machine import live_runs
from nbdist.machine.keys import KEY_VARIABLE
from nbdist.recording.reading import read_header, read_recording
from tests.support import BIN, write_script
from tests.system.multinode.drills import eventually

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

LOOP = range(9, 14)  # the lines of one step
SHELL = f"""
    sleep 1000 &
    {BIN}/torchrun --nproc-per-node 2 train.py | tee train.log
"""

OWNER = """
    import sys, nbdist
    command, file, detach, stage = sys.argv[1:]
    cluster = nbdist.launch(command, device="cpu", record=file, detach=bool(detach))
    cluster.step(stage) if stage else cluster.eval("0")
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


def stop_at_a_breakpoint(cluster, rng):
    cluster.resume(until_step=cluster.state.ranks[0].step + 1)
    line, rank = rng.choice(LOOP), rng.randrange(2)
    if rng.random() < 0.5:
        train(cluster, rng)
    cluster.break_at(f"train.py:{line}", rng.choice([None, "step % 3 == 0"]), ranks=[rank])
    if cluster.state.status == "paused":
        cluster.resume(wait=False)
    assert cluster.wait(PATIENCE)
    assert (cluster.state.status, cluster.why().outcome) == ("paused", "ok")
    assert cluster.stacks()[rank][0].frames[-1].line == line
    cluster.clear_breaks()
    for _ in range(rng.randrange(4)):
        cluster.next()
    assert_healthy(cluster)


def save_in_mid_run(cluster, rng):
    train(cluster, rng)
    step, file = cluster.state.ranks[0].step, new_recording()
    with file.open("xb") as saved:
        cluster.write_recording(saved)
    recording = read_recording(file)
    assert (recording.verdict.outcome, recording.state.ranks[0].step >= step) == ("ok", True)
    os.truncate(file, rng.randrange(file.stat().st_size))
    assert read_recording(file).state.verdict.outcome == "suspect"
    cluster.interrupt()
    assert_healthy(cluster)


def new_recording():
    return Path(f"{len(list(Path().glob('*.nbdist')))}.nbdist")


def launch_and_kill_the_kernel(cluster, rng, *, detach):
    """Returns the recording, and the processes that were the kernel's."""
    file, stage = new_recording(), rng.choice(STAGES) or ""
    words = [cluster.spec.command, file, "yes" * detach, stage]
    with subprocess.Popen([sys.executable, "owner.py", *words], stdout=subprocess.PIPE) as owner:
        assert owner.stdout.readline()
        family = psutil.Process(owner.pid).children(recursive=True)
        owner.kill()
    return file, family


def kill_a_kernel(cluster, rng):
    file, family = launch_and_kill_the_kernel(cluster, rng, detach=False)
    assert_gone(family)
    assert read_recording(file).state.verdict.outcome == "suspect"


def take_up_a_detached_run(cluster, rng):
    file, _ = launch_and_kill_the_kernel(cluster, rng, detach=True)
    keeper = psutil.Process(live_runs.find(read_header(file).id).pid)
    family = [keeper, *keeper.children(recursive=True)]
    try:
        for _ in range(rng.randrange(4)):
            OpenedCore(file, drives=False).disconnect()
        detached = OpenedCore(file)
        eventually(lambda: interrupts(detached))
        assert_healthy(detached)
        killed = rng.random() < 0.3
        if killed:
            keeper.kill()
            assert detached.wait_for(lambda state: state.stopped, PATIENCE)
        else:
            detached.stop()
        assert_gone(family)
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            keeper.terminate()
    assert OpenedCore(file).why().outcome == ("suspect" if killed else "ok")


def interrupts(detached):
    """Not until the run has noticed that the notebook which drove it is gone."""
    with contextlib.suppress(nbdist.NbdistError):
        detached.interrupt()
        return True


def assert_gone(processes):
    for process in psutil.wait_procs(processes, timeout=20)[1]:
        with contextlib.suppress(psutil.NoSuchProcess):
            assert process.status() == psutil.STATUS_ZOMBIE, process


# With how often each is drawn, after all have run once.
FAULTS = {
    kill_a_rank: 8,
    stop_a_rank: 4,
    interrupt: 8,
    click_twice: 4,
    stop_at_a_breakpoint: 8,
    save_in_mid_run: 4,
    kill_a_kernel: 1,
    take_up_a_detached_run: 2,
    kill_the_node: 1,
}
COMMANDS = ["torchrun --nproc-per-node 2 train.py"]
if LAUNCHES:
    COMMANDS.append("bash train.sh")


@pytest.mark.parametrize("command", COMMANDS)
def test_no_fault_hangs_misleads_or_leaks(tmp_path, monkeypatch, command):
    rng, me = random.Random(7), psutil.Process()
    more = max(LAUNCHES // len(COMMANDS) - len(FAULTS), 0)
    faults = [*FAULTS, *rng.choices(list(FAULTS), list(FAULTS.values()), k=more)]
    for name, source in {"train.py": ENDLESS, "train.sh": SHELL, "owner.py": OWNER}.items():
        write_script(tmp_path, source, name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(KEY_VARIABLE, str(tmp_path / "keys" / "key"))
    with tempfile.TemporaryDirectory() as scratch:
        monkeypatch.setenv("TMPDIR", scratch)
        monkeypatch.setattr(tempfile, "tempdir", scratch)
        children, descriptors = set(me.children(recursive=True)), me.num_fds()
        with core_of(nbdist.launch(command, device="cpu")) as cluster:
            for number, fault in enumerate(faults):
                print(number, fault.__name__, stage := rng.choice(STAGES))
                cluster.restart(stage)
                fault(cluster, rng)
        assert set(me.children(recursive=True)) <= children
        assert me.num_fds() <= descriptors
        assert list(Path(scratch).glob("nbdist*")) == []
