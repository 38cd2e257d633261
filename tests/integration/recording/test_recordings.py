"""What is reopened is what was seen live."""

import gzip
import json
import os
import signal
import subprocess
import sys

import pytest

import nbdist
from nbdist.api.cluster import core_of
from nbdist.recording.reading import read_state
from nbdist.views import html
from nbdist.views.plot import Plotter
from nbdist.views.stacks import stacks_text
from nbdist.views.text import status_text
from tests.integration.recording.scripts import TRAIN
from tests.support import write_script

TOKEN = "hf_" + "Ab1" * 12

WITHOUT_TORCH = """
import sys
sys.modules["torch"] = sys.modules["pynvml"] = None
from nbdist.cli import main
sys.exit(main(sys.argv[1:]))
"""


def seen(cluster):
    state = core_of(cluster).state
    parts = html.sections(state)
    return {
        **{name: parts[name] for name in ("grid", "waits", "gauges", "verdict", "steps", "memory")},
        "plot": Plotter().plot(state),
        "why": cluster.why(),
        "timeline": cluster.timeline(),
        "state": cluster.state,
        "output": [rank.output.lines() for rank in state.ranks],
    }


def test_a_crash_a_hang_and_a_pause_are_reopened_as_they_were(tmp_path, device):
    script = write_script(tmp_path, TRAIN)
    env = {"FAULT": "crash", "HF_TOKEN": TOKEN}
    with nbdist.launch([script], nproc=2, device=device, env=env, record="all", warm=True) as live:
        assert nbdist.open_run("all") is live
        live.resume(until_step=3)
        with pytest.raises(nbdist.NbdistError, match="is the recording of the current run"):
            nbdist.diff("all")
        live.execute("print(os.environ['HF_TOKEN']); kept = os.environ['HF_TOKEN']")
        paused = nbdist.open_run(live.save("paused"))
        assert paused.why() == live.why()
        assert paused.timeline() == live.timeline()
        assert "saved while the run was paused" in status_text(core_of(paused).state)

        live.resume()
        assert "ends early" in " ".join(read_state("all").notices)
        crashed = nbdist.open_run(live.save("crashed"))
        assert (crashed.why().outcome, crashed.why().ranks) == ("failed", [1])
        assert "batch = [8, 3] float32" in status_text(core_of(crashed).state)

        live.restart(env={"FAULT": "hang"})
        live.resume()
        stacks = live.stacks()
    again = nbdist.open_run("all")
    assert again is not live
    assert again.why().cause == "collective-mismatch"
    assert seen(again) == seen(live)
    assert stacks_text(again.stacks()) == stacks_text(stacks)
    assert "wrong = True  (rank 1)" in status_text(core_of(again).state)
    for name in ("all", "paused"):
        assert TOKEN.encode() not in gzip.decompress((tmp_path / name).read_bytes())

    command = [sys.executable, "-c", WITHOUT_TORCH, "open", "all", "--json", "--report", "a.html"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1, done.stderr
    assert json.loads(done.stdout)["summary"] == live.why().summary
    assert "Variables of train_step" in (tmp_path / "a.html").read_text()


def test_each_save_has_the_latest_variables_and_a_dead_rank_keeps_its_own(tmp_path):
    script = write_script(
        tmp_path,
        """
        import os
        def main(count):
            breakpoint()
            assert os.environ["RANK"] == "1"
            breakpoint()
        main(1)
        """,
    )

    def counts(file):
        frames = [rank.frames_read.variables for rank in read_state(file).ranks]
        return [[v.text for f in own[:1] for v in f.variables] for own in frames]

    with nbdist.launch([script], nproc=2, device="cpu", record="all") as live:
        live.resume()
        core_of(live).wait_for(lambda state: state.status == "paused")  # a rank may start late
        assert counts(live.save("first")) == [["1"], ["1"]]
        live.execute("count = 2")
        assert counts(live.save("second")) == [["2"], ["2"]]
        live.resume()
        core_of(live).wait_for(lambda state: state.ranks[1].phase == "paused")
        live.save("failed")
        os.kill(live.state.ranks[1].pid, signal.SIGKILL)
        core_of(live).wait_for(lambda state: not state.ranks[1].alive)
    assert counts("all") == [["2"], ["2"]]
