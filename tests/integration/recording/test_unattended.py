"""`nbdist run --record` in a batch job, when things go wrong around the training."""

import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import nbdist
from nbdist.api.cluster import core_of
from tests.integration.recording.scripts import UNTIL_TOLD, start_run
from tests.ports import free_port
from tests.support import BIN, TORCHRUN, marked_line, run_command, write_script
from tests.system.multinode.drills import PATIENCE, eventually

RECORDED = ("--record", "run.nbdist")
SAVED = ("rank 0 has saved its weights", "rank 1 has saved its weights")

# It makes a part of nbdist raise once there is a file `bug`.
WITH_A_BUG = """
import os, sys
from nbdist.cli import main
from nbdist.state import RunState
usual = RunState._sampled
RunState._sampled = lambda *args: 1 / 0 if os.path.exists("bug") else usual(*args)
sys.exit(main(sys.argv[2:]))
"""

# From then on, showing and judging the run raise too, each time that they are tried.
LASTING = """
import os
from nbdist.cluster.core import ClusterCore
from nbdist.diagnose.live import Judge
from nbdist.views.terminal import Progress
def spoil(owner, name):
    usual = getattr(owner, name)
    setattr(owner, name, lambda *args: 1 / 0 if os.path.exists("bug") else usual(*args))
spoil(Progress, "_tell_news")
spoil(Judge, "review")
spoil(ClusterCore, "why")
"""

# The time of --hold is over once a notebook has come.
ONE_VISIT = """
from nbdist.cluster.serving import RunServer
serve = RunServer.serve
def once(server, seconds):
    server._cluster.wait_for(lambda _: server._driver)
    serve(server, 0)
RunServer.serve = once
"""


class Job:
    def __init__(self, folder):
        self.folder, self._started = folder, []
        write_script(folder, UNTIL_TOLD)

    def start(self, *words, **options):
        self._started.append(start_run(self.folder, *words, **options))
        return self._started[-1]

    def training(self):
        """The ranks' processes and the first one's node, once they train."""
        marks = [self.folder / f"training{rank}" for rank in range(2)]
        eventually(lambda: all(mark.exists() and mark.read_text() for mark in marks))
        pids = [mark.read_text().split() for mark in marks]
        ranks = [psutil.Process(int(own)) for own, _ in pids]
        node = psutil.Process(int(pids[0][1]))
        self._started += [*ranks, node]
        return ranks, node

    def touch(self, name):
        (self.folder / name).touch()

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def end(self):
        for process in self._started:
            if isinstance(process, subprocess.Popen):
                process.terminate()  # after SIGKILL the training would go on
                process.wait(PATIENCE)
            elif process.is_running():
                process.kill()


@pytest.fixture
def job(tmp_path):
    job = Job(tmp_path)
    yield job
    job.end()


def have_ended(processes):
    def lives(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return eventually(lambda: not any(map(lives, processes)))


def test_a_time_limit_leaves_a_whole_recording_with_who_waited_where(job):
    soon = "from nbdist.cluster import frames; frames.LONG_WAIT = 0.5" + WITH_A_BUG
    words = ("--device", "cpu", "--env", "FAULT=slow", "train.py")
    run = job.start(*RECORDED, *words, before=[BIN / "python", "-c", soon])
    ranks, node = job.training()
    job.touch("go")
    last_call = marked_line(job.folder / "train.py", "# <- last")

    def has_recorded_the_last_wait():  # a long wait at the start gets its stacks too
        stacks = nbdist.open_run("run.nbdist").stacks()
        frames = (frame for stack in stacks.get(0, ()) for frame in stack.frames)
        return all(stacks.values()) and any(f.user and f.line == last_call for f in frames)

    eventually(has_recorded_the_last_wait)
    for process in (*ranks, node, run):  # as Slurm does
        process.terminate()
    assert run.wait(PATIENCE) == 1
    have_ended(ranks)
    recorded = nbdist.open_run("run.nbdist")
    assert (recorded.why().cause, core_of(recorded).is_whole) == ("external-signal", True)
    assert all(any(frame.user for frame in own[0].frames) for own in recorded.stacks().values())
    assert re.search("rank 0 waits in all_reduce .* for rank 1", recorded.why().evidence[-1])
    assert "noise" in job.log
    assert run_command("stop", "run.nbdist").stdout == "train.py has ended already.\n"

    again = job.start(*RECORDED, "train.py")
    assert again.wait(PATIENCE) == 2
    assert "run.nbdist exists already" in job.log


def test_the_training_outlives_a_killed_node(job, device):
    run = job.start(*RECORDED, "--device", device, "-n", "2", "train.py")
    ranks, node = job.training()
    node.kill()
    eventually(lambda: core_of(nbdist.open_run("run.nbdist")).is_whole)
    job.touch("go")
    assert run.wait(PATIENCE) == 1
    have_ended(ranks)
    assert all(line in job.log for line in (*SAVED, "the training has ended with status 0"))


def test_a_shell_script_outlives_a_killed_nbdist(job):
    line = " ".join(map(str, TORCHRUN))
    write_script(
        job.folder, f'{line} train.py | tee own.log\necho "then ${{PIPESTATUS[0]}}"', "a.sh"
    )
    run = job.start(*RECORDED, "--device", "cpu", "bash", "a.sh")
    ranks, node = job.training()
    run.kill()
    run.wait()
    eventually(lambda: "the training goes on" in job.log)
    job.touch("go")
    have_ended([*ranks, node])
    assert all(line in job.log for line in (*SAVED, "then 0"))
    assert SAVED[1] in (job.folder / "own.log").read_text()
    assert "ends early" in nbdist.open_run("run.nbdist").why().summary


def test_after_a_bug_in_nbdist_a_rank_fails_as_under_its_launcher(job):
    bug = [BIN / "python", "-c", WITH_A_BUG]
    run = job.start(*RECORDED, "--device", "cpu", "--env", "FAULT=crash", "train.py", before=bug)
    ranks, node = job.training()
    job.touch("bug")
    eventually(lambda: "the training goes on" in job.log)
    job.touch("go")
    assert run.wait(PATIENCE) == 1
    have_ended([*ranks, node])
    assert "ValueError: a bad batch" in job.log
    assert "the training has ended with status 1" in job.log
    assert "ZeroDivisionError" in nbdist.open_run("run.nbdist").why().summary


def test_the_training_outlives_a_bug_that_also_breaks_its_report(job):
    bug = [BIN / "python", "-c", LASTING + WITH_A_BUG]
    run = job.start(*RECORDED, "--device", "cpu", "train.py", before=bug)
    ranks, node = job.training()
    job.touch("bug")
    eventually(lambda: "the training goes on" in job.log)
    job.touch("go")
    assert run.wait(PATIENCE) == 1
    have_ended([*ranks, node])
    assert all(line in job.log for line in (*SAVED, "the training has ended with status 0"))
    assert nbdist.open_run("run.nbdist").why().outcome == "failed"


def test_a_full_disk_ends_only_the_recording(job):
    (job.folder / "small").mkdir()
    mount = 'mount -t tmpfs -o size=32k none small && "$@"; status=$?; cp small/a .; exit $status'
    small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    run = job.start("--record", "small/a", "--device", "cpu", "train.py", before=small_disk)
    eventually(lambda: "No space left on device" in job.log or run.poll() is not None)
    job.touch("go")
    assert run.wait(PATIENCE) == 0, job.log[-2000:]
    assert all(line in job.log for line in SAVED)
    assert "ends early" in nbdist.open_run("a").why().summary


@pytest.mark.exhaustive
def test_hung_ranks_are_held_for_a_notebook(job, device, monkeypatch):
    job.touch("go")
    words = ("--hold", "10", "--device", device, "-n", "2", "--env", "FAULT=hang", "train.py")
    run = job.start(*RECORDED, *words)
    eventually(lambda: "`nbdist stop " in job.log or run.poll() is not None)
    assert "collective-mismatch" in job.log
    held = nbdist.open_run("run.nbdist")
    assert (held.state.status, held.eval("rank")) == ("hung", [0, 1])
    ranks = [psutil.Process(rank.pid) for rank in held.state.ranks]
    held.interrupt()
    lines = iter(["p rank + 41", "q"])
    monkeypatch.setattr("builtins.input", lambda _: next(lines))
    held.debug(1)
    assert run_command("stop", "run.nbdist").stdout == "Stopped train.py.\n"
    assert run.wait(PATIENCE) == 1
    have_ended(ranks)
    eventually(lambda: not core_of(held).connected)
    assert held.why().cause == nbdist.open_run("run.nbdist").why().cause == "collective-mismatch"


@pytest.mark.parametrize("leaves_a_cell", [False, True])
def test_a_restart_that_the_notebook_does_not_finish_leaves_the_job_failed(job, leaves_a_cell):
    write_script(job.folder, "raise ValueError('a bad batch')")
    words = ("--hold", "10", "--device", "cpu", "-n", "1", "train.py")
    run = job.start(*RECORDED, *words, before=[BIN / "python", "-c", ONE_VISIT + WITH_A_BUG])
    eventually(lambda: "`nbdist stop " in job.log)
    held = core_of(nbdist.open_run("run.nbdist"))
    held.restart()
    if leaves_a_cell:
        with ThreadPoolExecutor() as pool:
            pool.submit(held.execute, "import time; time.sleep(600)")
            held.wait_for(lambda state: state.ranks[0].cell is not None)
            held.disconnect()
    else:
        held.stop()
    assert run.wait(PATIENCE) == 1
    assert job.log.count("Verdict  ") == job.log.count("user-error") == 2, job.log


def test_torchrun_starts_the_line_twice_and_nobody_comes_for_the_held_ranks(job):
    """Each of two torchruns stands for a machine."""
    job.touch("go")
    port = free_port()
    runs = []
    for index in (1, 0):
        place = ["--nnodes=2", f"--node-rank={index}", "--master-addr=127.0.0.1"]
        outer = [BIN / "torchrun", *place, f"--master-port={port}", "--no-python"]
        words = ("--hold", "0.01", "--device", "cpu", "-n", "1", "--env", "FAULT=crash", "train.py")
        runs.append(job.start(*RECORDED, *words, before=outer))
    assert runs[1].wait(PATIENCE) == 1
    runs[0].send_signal(signal.SIGTERM)
    runs[0].wait(PATIENCE)
    recorded = nbdist.open_run("run.nbdist")
    assert (recorded.why().cause, recorded.why().ranks) == ("user-error", [1]), job.log
    assert len(core_of(recorded).state.nodes) == 2
    assert "The ranks are held on" in job.log


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--hold", "5"], "--hold needs --record"),
        (["--hold", "nan", *RECORDED], "a number of minutes"),
        (["--record", "nowhere/a"], "There is no folder"),
        (["--record", "~no-such-user/a"], "There is no folder"),
        (["--record", "a" * 300 + "/a"], "There is no folder"),
    ],
)
def test_a_wrong_line_starts_nothing(job, words, cause):
    done = run_command("run", *words, "train.py")
    assert (done.returncode, cause in done.stderr) == (2, True)
