"""A run that outlives its kernel."""

import contextlib
import json
import subprocess

import psutil
import pytest

import nbdist
from nbdist.api.cluster import core_of
from nbdist.cluster.opened import OpenedCore
from nbdist.machine import live_runs
from nbdist.machine.keys import KEY_VARIABLE, load_keys
from nbdist.recording.reading import read_header
from tests.integration.recording.scripts import TRAIN
from tests.integration.recording.test_unattended import have_ended
from tests.kernel import Kernel
from tests.support import BIN, run_command, write_script
from tests.system.multinode.drills import eventually


@pytest.fixture(autouse=True)
def nothing_is_left(tmp_path, key):
    yield
    if (tmp_path / "run.nbdist").exists():
        run_command("stop", tmp_path / "run.nbdist")


@pytest.mark.exhaustive
def test_it_is_taken_up_with_everything_working(tmp_path, device, monkeypatch):
    script = write_script(tmp_path, TRAIN)
    with Kernel(cwd=tmp_path) as first:
        first.check("%load_ext nbdist")
        assert "needs --record" in first.run("%dist_launch --detach train.py").error
        line = f"--record run.nbdist --detach --device {device} -n 2 --env FAULT=endless train.py"
        assert "`nbdist stop " in first.check(f"%dist_launch {line}")
        first.check("%dist_continue --until-step 2")
        for other in ("%dist_launch train.py", "%dist_bisect env:BATCH=1..8 --memory-limit 1GiB"):
            assert "--replace" in first.run(other).error

        second = nbdist.open_run("run.nbdist")
        assert [rank.step for rank in second.state.ranks] == [2, 2]
        with pytest.raises(nbdist.NbdistError, match=f"Another notebook .*{first.process.pid}"):
            second.resume(wait=False)
        with pytest.raises(nbdist.NbdistError, match="Another notebook"):
            second.stop()

        def trains():
            return second.state.ranks[0].step > 4

        assert "The run is running" in first.run("%dist_continue", interrupt_on=trains).error
        first.process.kill()

    def takes_over():
        with contextlib.suppress(nbdist.NbdistError):
            second.interrupt()
            return True

    assert second.state.status == "running"
    eventually(takes_over)
    step = second.state.ranks[0].step
    assert second.eval("step") == [step, step]
    assert len(second.timeline().rows) == 2 * step
    second.push(large=bytes(3 * 2**20))
    assert second.execute("print(len(large))", ranks=[1]) == [str(3 * 2**20)]
    assert second.compare("model").same
    assert second.memory().ranks.keys() == {0, 1}
    with pytest.raises(nbdist.RankError, match="ZeroDivisionError"):
        second.eval("1 / 0")
    line = next(
        n for n, text in enumerate(script.read_text().split("\n"), 1) if ".backward" in text
    )
    assert second.break_at(f"train.py:{line}", ranks=range(2)) == 1
    second.resume()
    second.next()
    assert second.stacks()[0][0].frames[-1].line == line + 1
    second.clear_breaks()

    second.restart(env={"FAULT": "crash"})
    second.resume()
    assert second.eval("batch.shape[1]", ranks=[1]) == [3]
    assert any("`nbdist stop " in notice for notice in core_of(second).state.notices)
    assert nbdist.open_run(second.save("copy.nbdist")).why().ranks == [1]
    assert json.loads(run_command("open", "run.nbdist", "--json").stdout)["ranks"] == [1]

    # Somebody else has the recording, and has even got hold of the note with its address.
    run_id = read_header("run.nbdist").id
    keeper = live_runs.find(run_id)
    family = [psutil.Process(keeper.pid), *psutil.Process(keeper.pid).children(recursive=True)]
    with monkeypatch.context() as other:
        other.setenv(KEY_VARIABLE, str(tmp_path / "other" / "key"))
        load_keys(create=True)
        live_runs.post(run_id, keeper.address)
        done = subprocess.run(
            [BIN / "nbdist", "stop", "run.nbdist"], capture_output=True, text=True
        )
        assert (done.returncode, "cannot be reached" in done.stderr) == (2, True)
        for _ in range(50):  # the refusal may come before or after the first call is queued
            assert OpenedCore(tmp_path / "run.nbdist").unreachable
    assert second.eval("rank", ranks=[1]) == [1]

    second.stop()
    have_ended(family)
    assert live_runs.find(run_id) is None
    ended = nbdist.open_run("run.nbdist")
    assert (core_of(ended).is_whole, ended.why().summary) == (True, second.why().summary)
    assert not any("`nbdist stop " in notice for notice in core_of(ended).state.notices)


def test_a_signal_after_the_scripts_end_leaves_its_verdict(tmp_path):
    write_script(tmp_path, "print('done')")
    cluster = nbdist.launch("train.py", nproc=1, device="cpu", record="run.nbdist", detach=True)
    cluster.resume()
    keeper = psutil.Process(live_runs.find(read_header("run.nbdist").id).pid)
    keeper.terminate()
    have_ended([keeper])
    eventually(lambda: not core_of(cluster).connected)
    assert nbdist.open_run("run.nbdist").why().outcome == "ok"
