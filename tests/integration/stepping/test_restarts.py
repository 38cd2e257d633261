"""Warm restarts, with small stand-alone libraries so that no test has to import torch."""

import pytest

from tests.support import launch, write_script


@pytest.fixture
def project(tmp_path):
    libraries = tmp_path / "site-packages"
    libraries.mkdir()
    write_script(libraries, "import os; pid = os.getpid(); mode = os.getenv('MODE')", "heavy.py")
    write_script(libraries, "", "patcher.py")
    write_script(tmp_path, "value = 1", "helper.py")
    script = write_script(tmp_path, "import os, heavy, helper, nbdist\nwith nbdist.stage('go'): 0")
    with launch(script, env={"PYTHONPATH": str(libraries)}) as cluster:
        cluster.resume()
        yield cluster, script, libraries


def run_again(cluster, **options):
    cluster.restart(**options)
    cluster.resume()
    assert cluster.state.status == "finished"
    return cluster.eval("heavy.pid != os.getpid()") == [True, True], " ".join(cluster.state.notices)


def test_a_restart_is_warm_and_picks_up_edits(project):
    cluster, script, _ = project
    assert not cluster.state.ranks[0].warm
    write_script(script.parent, "value = 22", "helper.py")
    script.write_text(script.read_text() + "\nadded = helper.value + 1")
    assert run_again(cluster) == (True, "")
    assert cluster.eval("added") == [23, 23]
    assert run_again(cluster, cold=True) == (False, "")


@pytest.mark.parametrize(
    ("first_line", "reason"),
    [
        ("import os; os.environ['MODE'] = 'new'", "sets MODE above its import of heavy"),
        ("import sys; sys.modules['patcher'] = None", "hides patcher above its import of heavy"),
        ("import patcher", "now imports patcher before heavy"),
    ],
)
def test_an_edit_that_warm_ranks_would_miss_goes_cold(project, first_line, reason):
    cluster, script, _ = project
    script.write_text(f"{first_line}\n{script.read_text()}")
    warm, notices = run_again(cluster)
    assert not warm
    assert reason in notices


def test_an_upgraded_package_goes_cold_once(project):
    cluster, _, libraries = project
    assert run_again(cluster)[0]
    (libraries / "heavy.py").write_text((libraries / "heavy.py").read_text() + "\nversion = 2")
    assert run_again(cluster) == (False, "Started cold, because heavy.py has changed.")
    assert run_again(cluster) == (True, "")
    assert cluster.eval("heavy.version") == [2, 2]


def test_a_library_that_reads_its_rank_at_import_goes_cold(project):
    cluster, script, libraries = project
    write_script(libraries, "import os; rank = os.getenv('RANK')", "ranked.py")
    script.write_text("import ranked\n" + script.read_text())
    run_again(cluster)
    assert run_again(cluster) == (
        False,
        "Started cold, because ranked reads RANK when it is imported.",
    )
    assert cluster.eval("ranked.rank") == ["0", "1"]


def test_unseeded_warm_ranks_draw_their_own_numbers(start):
    cluster = start("import numpy, random")
    cluster.resume()
    first, second = cluster.eval(
        "torch.rand((), device=device), numpy.random.rand(), random.random()"
    )
    assert all(a != b for a, b in zip(first, second, strict=True))


def test_a_stopped_cluster_can_be_restarted(project):
    cluster, *_ = project
    cluster.stop()
    cluster.restart("go")
    assert cluster.eval("helper.value") == [1, 1]
