"""Commands with a launcher somewhere inside."""

import json
import sys
import venv
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

import nbdist
from nbdist.api.cluster import core_of
from nbdist.views.dashboard.controls import Controls
from tests.support import marked_line, run_command, write_script


def start(command, device="cpu", **options):
    return core_of(nbdist.launch(command, device=device, **options))


def run(*words):
    done = run_command("run", "--json", "--device", "cpu", *words)
    return json.loads(done.stdout), done.stderr


def test_a_shell_script_is_stepped_restarted_warm_and_gets_the_output(folder, device):
    with start("bash train.sh --fault crash", device, env={"GREETING": "ours"}) as cluster:
        cluster.step("first_backward")
        assert (cluster.state.title, cluster.spec.device) == ("train.py", device)
        assert cluster.eval("rank, os.environ['GREETING']") == [(0, "ours"), (1, "ours")]
        cluster.execute("print('from a cell')")
        cluster.resume()
        verdict = cluster.why()
        assert (verdict.ranks, verdict.location.line) == ([1], marked_line("train.py"))
        assert cluster.eval("step", [1]) == [1]

        script = folder / "train.py"
        script.write_text(script.read_text().replace('raise ValueError("bad row")', "pass"))
        cluster.restart()
        assert all(rank.warm for rank in cluster.state.ranks)
        cluster.resume()
        assert (cluster.state.status, cluster.why().outcome) == ("finished", "ok")
        assert cluster.state.job.output.lines()[-1] == "status 0"
        log = sorted((folder / "train.log").read_text().splitlines())
        assert log == ["trained on rank 0", "trained on rank 1"]
        assert (folder / "prepared.txt").read_text() == "preparing\n"

        with (folder / "train.sh").open("a") as shell:
            shell.write("# changed\n")
        cluster.restart()
        assert (folder / "prepared.txt").read_text() == "preparing\n" * 2
        assert cluster.state.status == "paused"
        family = psutil.Process(cluster.state.nodes[0].pid).children(recursive=True)
        assert {"bash", "tee"} <= {process.name() for process in family}
    assert psutil.wait_procs(family, timeout=10)[1] == []


def test_each_training_command_is_taken_in_turn_and_gets_its_status(folder):
    write_script(
        folder, "import sys\nprint('ran', sys.argv[1])\nsys.exit(int(sys.argv[1]))", "a.py"
    )
    line = (
        "cd . && torchrun --nproc-per-node 1 a.py 3; echo first $?\n"
        f"nohup {sys.executable} -m torch.distributed.run --nproc-per-node 2 a.py 0 > log &\n"
        "wait $!; echo second $?"
    )
    verdict, printed = run(line)
    assert [
        line for line in printed.splitlines() if line.startswith(("ran", "first", "second"))
    ] == ["ran 3", "first 1", "second 0"]
    assert (folder / "log").read_text() == "ran 0\nran 0\n"
    assert (verdict["outcome"], verdict["ranks"]) == ("failed", [0])


def test_a_script_in_the_background_is_followed_to_its_last_training(folder):
    (folder / "a.py").write_text("import sys; assert sys.argv[1] == 'first', 'second'")
    verdict, _ = run("(torchrun a.py first; torchrun a.py second) > log 2>&1 &")
    assert verdict["summary"] == "Rank 0 raised AssertionError: second"


def test_a_command_that_prepares_can_only_be_restarted_or_stopped(folder):
    with start("sleep 999; torchrun train.py") as cluster, cluster.lock:
        assert Controls(cluster, lambda: None).view()["enabled"] == ["restart", "stop"]


@pytest.mark.parametrize(("line", "status"), [("true", 127), ("python train.py", 2)])
def test_windows_line_endings_are_named(folder, line, status):
    (folder / "windows.sh").write_bytes(f"{line}\r\n".encode())
    with start("bash windows.sh") as cluster:
        with pytest.raises(nbdist.NbdistError, match=rf"no rank to run on.*status {status}"):
            cluster.eval("1")
        assert "Windows line endings" in cluster.why().fixes[0]


@pytest.mark.parametrize(
    ("line", "outcome", "summary"),
    [
        ("sleep 999 & echo no data >&2; exit 4", "failed", "status 4, before it started any rank"),
        ("python -c 'print(\"no data\")' | cat", "suspect", "started no ranks"),
        ("torchrun empty.py; echo no data; exit 5", "failed", "status 5, outside its ranks"),
    ],
)
def test_what_goes_wrong_around_the_ranks_is_told_with_its_output(folder, line, outcome, summary):
    (folder / "empty.py").touch()
    verdict, _ = run(line)
    assert (verdict["outcome"], verdict["evidence"]) == (outcome, ["It printed: no data"])
    assert summary in verdict["summary"]


def test_it_survives_a_pythonpath_and_keeps_the_users_sitecustomize(folder, monkeypatch):
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text("import builtins; builtins.marked = 'yes'")
    (folder / "show.py").write_text("import os; print('rank', marked, os.environ['PYTHONPATH'])")
    own = f"{folder / 'site'}:{Path(nbdist.__file__).parents[1]}"
    monkeypatch.setenv("PYTHONPATH", own)
    line = """python -c 'print("helper", marked)'; torchrun show.py"""
    line += f"; PYTHONPATH={own} torchrun show.py"
    verdict, printed = run(line)
    assert verdict["outcome"] == "ok"
    assert "helper yes\n" in printed
    assert printed.count(f"rank yes {own}\n") == 2
    assert "The run before this one, of show.py, finished." in printed


def test_another_environment_needs_no_nbdist(folder, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
    venv.create(folder / "other", symlinks=True)
    packages = next(folder.glob("other/lib/*/site-packages"))
    (packages / "torch").symlink_to(Path(find_spec("torch").origin).parent)
    (folder / "where.py").write_text("import sys; raise KeyError(sys.prefix)")
    verdict, _ = run(". other/bin/activate && python -m torch.distributed.run where.py")
    assert verdict["summary"] == f"Rank 0 raised KeyError: '{folder / 'other'}'"


def test_a_launcher_that_cannot_be_read_runs_itself_and_its_ranks_are_watched(folder):
    (folder / "each.sh").write_text("#!/bin/sh\nexec python train.py --fault skip\n")
    (folder / "each.sh").chmod(0o755)
    launcher = "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 --no-python"
    verdict, printed = run(f"{launcher} ./each.sh")
    assert (verdict["outcome"], verdict["cause"]) == ("hung", "collective-mismatch")
    assert "The launcher runs itself" in printed
