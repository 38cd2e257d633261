"""`nbdist inspect` and `%dist_inspect`, on jobs that plain torchrun has started."""

import ctypes
import json
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
from IPython.core.interactiveshell import InteractiveShell

import nbdist
from nbdist.magics.inspect import InspectMagics
from tests.integration.inspection.conftest import JOBS, Job, on_the_cpu, started, until
from tests.ports import free_port
from tests.support import BIN, TORCHRUN, marked_line, run_command

ROOT = Path(__file__).parents[3]
NOT_DUMPABLE = "import ctypes; ctypes.CDLL(None).prctl(4, 0); open('closed', 'w'); input()"


def test_a_hung_job_is_diagnosed_and_then_goes_on_as_it_was(device, tmp_path):
    variables = {"NCCL_RAS_ADDR": f"127.0.0.1:{free_port()}", "PYTHONPATH": str(ROOT)}
    with started([*TORCHRUN, JOBS, "polling", tmp_path], device, **variables) as launcher:
        job = Job(tmp_path, 2)
        report = tmp_path / "report.md"

        def inspected():
            done = run_command("inspect", launcher.pid, "--seconds=1", "--json", "--report", report)
            return done.returncode != 0 and done

        done = until(inspected)
        assert done.returncode == 1, done.stderr
        verdict = json.loads(done.stdout)
        assert (verdict["outcome"], verdict["ranks"]) == ("hung", [1])
        assert verdict["location"] == {"file": str(JOBS), "line": marked_line(JOBS, "<- polling")}
        for text in (done.stderr, report.read_text()):
            assert "└─ rank 1" in text
            assert "NCCL's RAS report\nNCCL version" in text

        stopped = psutil.Process(job.pids[0])
        stopped.suspend()
        until(lambda: stopped.status() == psutil.STATUS_STOPPED)
        verdict = nbdist.inspect_job(job.pids[1], seconds=1)
        assert (verdict.ranks, verdict.confidence) == ([0], "proven")
        assert stopped.status() == psutil.STATUS_STOPPED
        stopped.resume()

        line = [BIN / "nbdist", "inspect", "--seconds=600", str(launcher.pid)]
        with psutil.Popen(line, preexec_fn=as_in_a_terminal) as watch:
            spies = until(watch.children)
            watch.send_signal(signal.SIGINT)
            assert watch.wait() == 130
        until(lambda: not any(map(is_running, spies)))

        (tmp_path / "go").touch()
        assert launcher.wait() == 0


def as_in_a_terminal():
    """A test run in a shell's background would pass on that it ignores Ctrl-C."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def is_running(process):
    return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


@on_the_cpu
def test_the_magic_shows_the_verdict_and_the_stacks(forks, capsys):
    shell = InteractiveShell()
    shell.register_magics(InspectMagics)
    with forks.job("fast_loop") as job:
        shell.user_ns["pid"] = job.parent.pid
        shell.run_line_magic("dist_inspect", "--seconds 1 {pid}")
    shown = capsys.readouterr().out
    assert shown.startswith("✓ The job is")
    assert "in fast_loop" in shown


def without_the_right_to_ptrace():
    drop_from_bounding_set, sys_ptrace = 24, 19
    if os.getuid() == 0:
        assert ctypes.CDLL(None).prctl(drop_from_bounding_set, sys_ptrace) == 0


def test_where_ptrace_is_denied_it_says_what_to_do(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Under a shell of its own, so that no other test's process could be a rank of the same job.
    line = 'RANK=0 WORLD_SIZE=2 "$0" -c "$1"; exit'
    with started(["sh", "-c", line, sys.executable, NOT_DUMPABLE]) as shell:
        until(Path("closed").exists)
        (rank,) = shell.children()
        done = run_command("inspect", rank.pid, preexec_fn=without_the_right_to_ptrace)
    assert done.returncode == 2
    assert f"process {rank.pid} needs the right to ptrace it" in done.stderr
    assert "--cap-add SYS_PTRACE" in done.stderr


def test_a_process_that_is_no_job_is_refused():
    with started(["cat"]) as other, pytest.raises(nbdist.NbdistError, match="neither a rank nor"):
        nbdist.inspect_job(other.pid)
    with pytest.raises(nbdist.NbdistError, match=f"There is no process {other.pid}"):
        nbdist.inspect_job(other.pid)
    with pytest.raises(nbdist.NbdistError, match="1 to 3600 whole seconds"):
        nbdist.inspect_job(other.pid, seconds=0)
