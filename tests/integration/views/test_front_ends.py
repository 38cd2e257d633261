"""The dashboard's buttons on real ranks, and what shows where there are no widgets."""

import subprocess
import sys
import threading
from types import SimpleNamespace

import nbformat
import pytest
from nbclient import NotebookClient

from nbdist.protocol.events import Finished
from nbdist.protocol.run_events import Abilities, Entry, RunStarted, Stopped
from nbdist.state import replay
from nbdist.views.dashboard.controls import Controls
from nbdist.views.dashboard.display import Dashboard
from tests.support import launch, write_script

SCRIPT = """
    import time
    import nbdist
    with nbdist.stage("one"):
        print("in one")
    with nbdist.stage("two"):
        print("in two")
    print("forever")
    while True:
        time.sleep(0.05)
"""
LAUNCH = "%dist_launch -n 1 --device cpu train.py"


@pytest.fixture
def script(tmp_path):
    return write_script(tmp_path, SCRIPT)


class Buttons(Controls):
    """Each press returns once its action has been carried out."""

    def __init__(self, cluster):
        self.cluster, self.changed = cluster, threading.Condition()
        super().__init__(cluster, self.announce)

    def announce(self):
        with self.changed:
            self.changed.notify_all()

    def press(self, action, pause=None):
        self.click(action, self.cluster.pause_id if pause is None else pause)
        with self.changed:
            assert self.changed.wait_for(lambda: self.view()["enabled"], timeout=120)


def test_the_buttons_move_the_ranks_and_drop_stale_clicks(script, monkeypatch):
    with launch(script, nproc=1) as cluster:
        buttons = Buttons(cluster)
        cluster.wait()
        first = cluster.pause_id
        for action in ("step", "step", "stop", "no such action"):
            buttons.press(action, first)
            cluster.wait()
        assert (cluster.state.status, cluster.state.common_stages) == ("paused", ["one"])

        buttons.press("breakdown")
        assert "rank 0" in buttons.answers()["breakdown"].lower()
        monkeypatch.setitem(sys.modules, "nbdist.views.stacks", None)
        buttons.press("stacks")
        assert buttons.problem.startswith("Stacks failed: ModuleNotFoundError")
        cluster.step()
        assert buttons.problem == ""

        buttons.press("continue")
        assert cluster.wait_for(lambda state: "forever" in state.ranks[0].output.lines(), 120)
        assert buttons.view()["enabled"][:3] == ["interrupt", "restart", "stop"]
        assert (buttons.problem, buttons.answers()["breakdown"]) == ("", "")

        buttons.press("interrupt")
        assert cluster.wait_for(lambda state: state.status == "paused", 120)
        buttons.press("restart")
        cluster.wait()
        assert (cluster.state.status, cluster.state.common_stages) == ("paused", [])


def test_with_no_widgets_the_html_keeps_up_and_a_report_is_written(script):
    cells = [
        "import sys; sys.modules['anywidget'] = None\n%load_ext nbdist",
        LAUNCH,
        "%dist_step two",
        "%dist_report report.md",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    NotebookClient(notebook, resources={"metadata": {"path": script.parent}}).execute()

    (dashboard,) = notebook.cells[1].outputs
    assert set(dashboard.data) == {"text/html", "text/plain"}
    for form in dashboard.data.values():
        assert "after two" in form
        assert "in one\n" in form
    report = (script.parent / "report.md").read_text()
    for part in ("PAUSED after two", "### Stacks", "### Environment", "in two"):
        assert part in report


def test_a_terminal_gets_text(script):
    session = f"%load_ext nbdist\n{LAUNCH}\n%dist_step\n%dist_status"
    command = [sys.executable, "-m", "IPython", "--HistoryManager.enabled=False", "-c", session]
    done = subprocess.run(command, cwd=script.parent, capture_output=True, text=True, check=True)
    assert "‖ Rank 0 paused after one" in done.stdout
    assert "train.py · 1 rank · gloo on CPU · PAUSED after one" in done.stdout
    assert "<div" not in done.stdout


def test_a_replayed_run_draws_without_a_cluster(monkeypatch):
    started = RunStarted("train.py", "train.py", "cpu", 1, Abilities(), shares_gpus=False)
    events = [(None, started), (0, Finished()), (None, Stopped())]
    state = replay(Entry(1.0, 0, rank, event) for rank, event in events)
    shown = []
    monkeypatch.setattr(f"{Dashboard.__module__}.display", lambda bundle, **_: shown.append(bundle))
    Dashboard(SimpleNamespace(state=state, lock=threading.Lock())).show()
    assert "train.py" in shown[0]["text/html"]
    assert "finished" in shown[0]["text/plain"].lower()
