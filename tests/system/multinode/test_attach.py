"""Processes that something else starts, on this machine's loopback."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

import nbdist
from nbdist.api.cluster import core_of
from nbdist.views.dashboard.controls import Controls
from nbdist.views.text import status_text
from tests.support import BIN, marked_line, run_command, write_script
from tests.system.multinode.drills import PATIENCE, eventually, until

# Each worker does what the lines of its standard input say, on a thread, as an actor would.
PUPPET = """
    import sys
    import threading
    from datetime import timedelta

    import torch
    import torch.distributed as dist
    from torch.distributed import init_process_group

    import nbdist
    from nbdist.rank.attached import rejoining

    rejoining.INTERVAL = 1e6  # it joins a notebook only when it is told to

    def obey(line):
        try:
            exec(line, globals())
            print("done", flush=True)
        except Exception as error:
            print(repr(error).replace("\\n", " "), flush=True)

    def meet(file, rank, **options):
        init_process_group("gloo", init_method=f"file://{file}", rank=rank, world_size=2, **options)

    def uncaught(call):
        try:
            call()
        except RuntimeError:
            sys.excepthook(*sys.exc_info())

    def reduce():
        dist.all_reduce(torch.ones(1))  # <- here

    for line in sys.stdin:
        thread = threading.Thread(target=obey, args=[line])
        thread.start()
        thread.join()
"""

SPAWNED = """
    import sys

    import torch
    import torch.distributed as dist

    def work(rank, file):
        dist.init_process_group("gloo", init_method=f"file://{file}", rank=rank, world_size=2)
        dist.barrier()
        if rank == 1:
            raise KeyError("labels")  # <- here
        dist.barrier()

    if __name__ == "__main__":
        torch.multiprocessing.start_processes(work, [sys.argv[1]], 2, start_method=sys.argv[2])
"""


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


class Puppet:
    def __init__(self, script):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self.process = subprocess.Popen([sys.executable, script], text=True, **pipes)

    def tell(self, line):
        print(line, file=self.process.stdin, flush=True)

    def hear(self):
        return self.process.stdout.readline().strip()


def together(*orders):
    for puppet, line in orders:
        puppet.tell(line)
    assert [puppet.hear() for puppet, _ in orders] == ["done"] * len(orders)


@pytest.fixture
def puppets(tmp_path):
    script, started = write_script(tmp_path, PUPPET, "worker.py"), []

    def start(count):
        started.extend(Puppet(script) for _ in range(count))
        return started

    start.script = script
    yield start
    for puppet in started:
        puppet.process.kill()
        puppet.process.communicate()


def test_workers_with_groups_of_their_own_are_watched_and_left_alone(puppets, tmp_path):
    a, b, c, d = puppets(4)
    one, two = tmp_path / "one", tmp_path / "two"
    with core_of(nbdist.watch(hang_timeout=1)) as cluster:
        assert "nbdist attach --to 127.0.0.1:" in status_text(cluster.state)
        # One job attaches late and unevenly. The other numbers its members the other way round.
        together((a, f"meet('{one}', 0)"), (b, f"meet('{one}', 1)"))
        together(
            (a, "dist.send(torch.ones(1), 1); reduce()"),
            (b, "dist.recv(torch.ones(1), 0); reduce()"),
        )
        together((a, "assert nbdist.attach()"))
        together((a, "reduce()"), (b, "reduce()"))
        for puppet in (b, c, d):
            together((puppet, "assert nbdist.attach()"))
        together((c, f"meet('{two}', 1)"), (d, f"meet('{two}', 0)"))
        together(*((puppet, "dist.broadcast(torch.ones(1), 0)") for puppet in (a, b, c, d)))
        until(
            cluster,
            lambda s: all(r.collectives and r.collectives[-1].peer is not None for r in s.ranks),
        )
        assert [rank.pid for rank in cluster.state.ranks] == [p.process.pid for p in (a, b, c, d)]
        assert [rank.collectives[-1].peer for rank in cluster.state.ranks] == [0, 0, 3, 3]
        assert cluster.why().outcome == "ok"
        assert cluster.eval("__import__('torch').distributed.get_rank()") == [0, 1, 1, 0]

        for waiting, late, culprit in ((a, b, 1), (d, c, 2)):
            waiting.tell("reduce()")
            until(cluster, lambda state: state.status == "hung")
            assert (cluster.why().cause, cluster.why().ranks) == ("collective-timeout", [culprit])
            assert cluster.state.waits[0].call.where.line == marked_line(puppets.script)
            with pytest.raises(nbdist.NbdistError, match="only watches"):
                cluster.restart()
            offered = Controls(cluster, lambda: None).view()["enabled"]
            assert "stop" in offered and "restart" not in offered
            together((late, "reduce()"))
            assert waiting.hear() == "done"
            until(cluster, lambda state: state.status == "running")

        d.tell("__import__('ctypes').string_at(0)")
        until(cluster, lambda state: state.failed_ranks)
        assert (cluster.why().cause, cluster.why().ranks) == ("native-crash", [3])
        assert d.process.wait(PATIENCE) == -signal.SIGSEGV
        node = cluster.state.nodes[0].pid
    eventually(lambda: not psutil.pid_exists(node) or psutil.Process(node).status() == "zombie")
    together((a, "reduce()"), (b, "reduce()"))

    with core_of(nbdist.watch()) as cluster:
        together((a, "assert nbdist.attach()"), (b, "assert nbdist.attach()"))
        # torch 2.6 keeps to the first timeout, which has to leave time to connect.
        together(*((p, "hasty = dist.new_group(timeout=timedelta(seconds=15))") for p in (a, b)))
        together((a, "dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.2), hasty)"))
        a.tell("uncaught(lambda: dist.all_reduce(torch.ones(1), group=hasty))")
        assert a.hear() == "done"
        until(cluster, lambda state: state.failed_ranks)
        assert "Timed out" in cluster.state.ranks[0].failure.error.message
        assert (cluster.why().cause, cluster.why().ranks) == ("collective-timeout", [1])

    with core_of(nbdist.watch(hang_timeout=0.5)) as cluster:
        together((b, "assert nbdist.attach()"))
        b.tell("reduce()")
        until(cluster, lambda state: state.status == "hung")
        assert "that group's rank 0 never attached" in cluster.why().summary
        assert "absent" in status_text(cluster.state)
        together((a, "reduce()"))
        assert b.hear() == "done"

    with core_of(nbdist.watch()) as cluster:
        together((a, "assert nbdist.attach()"), (b, "assert nbdist.attach()"))
        b.tell("uncaught(reduce)")
        until(cluster, lambda state: state.waits)
        assert any(s.frames[-1].function == "all_reduce" for s in cluster.stacks()[1] if s.frames)
        a.process.kill()
        until(cluster, lambda state: state.failed_ranks and state.ranks[0].exit)
        assert (cluster.why().cause, cluster.why().ranks) == ("external-signal", [0])

    together((c, "assert not nbdist.attach()"))
    assert "No notebook is waiting" in c.process.communicate()[1]
    assert c.process.returncode == 0


def test_a_paused_job_runs_on_when_the_notebook_is_killed(tmp_path):
    code = (
        "import nbdist.api.runs; nbdist.watch(); c = nbdist.api.runs.launched(); print(flush=True);"
        "c.wait_for(lambda s: s.status == 'running'); c.interrupt();"
        "print(c.state.status, flush=True); input()"
    )
    job_source = """
        import os, sys, time
        import nbdist
        assert nbdist.attach()
        while not os.path.exists(sys.argv[1]):
            time.sleep(0.01)
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    env = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", code], env=env, **pipes) as notebook:
        notebook.stdout.readline()
        job = subprocess.Popen(
            [sys.executable, write_script(tmp_path, job_source), tmp_path / "go"]
        )
        try:
            assert notebook.stdout.readline().strip() == "paused"
            notebook.kill()
            (tmp_path / "go").touch()
            assert job.wait(PATIENCE) == 0
        finally:
            job.kill()
            notebook.kill()


def test_mp_spawn_joins_the_waiting_notebook_with_no_change(tmp_path):
    script = write_script(tmp_path, SPAWNED)
    with core_of(nbdist.watch()) as cluster:
        done = run_command("attach", "--", sys.executable, script, tmp_path / "store", "spawn")
        until(cluster, lambda state: all(rank.exit for rank in state.ranks))
        verdict = cluster.why()
    assert done.returncode == 1 and "KeyError: 'labels'" in done.stderr
    assert (len(cluster.state.ranks), verdict.cause, verdict.ranks) == (2, "user-error", [1])
    assert verdict.location.line == marked_line(script)


def test_with_no_notebook_the_terminal_gives_the_verdict(tmp_path):
    script = write_script(tmp_path, SPAWNED)
    write_script(tmp_path, "print('their own hook ran')", "sitecustomize.py")
    command = [BIN / "python", script, tmp_path / "store", "fork"]
    env = {**os.environ, "PYTHONPATH": str(tmp_path)}
    done = run_command("attach", "--json", "--", *command, env=env)
    verdict = json.loads(done.stdout.splitlines()[-1])
    assert (done.returncode, verdict["cause"], verdict["ranks"]) == (1, "user-error", [1])
    assert "their own hook ran" in done.stderr


def test_a_job_joins_the_next_notebook(puppets):
    (puppet,) = puppets(1)
    with core_of(nbdist.watch()) as first:
        together((puppet, "kept = 7; rejoining.INTERVAL = 0.1; assert nbdist.attach()"))
        until(first, lambda state: state.ranks[0].phase == "running")
    with core_of(nbdist.watch()) as second:
        until(second, lambda state: state.ranks[0].phase == "running")
        assert second.eval("kept") == [7]
