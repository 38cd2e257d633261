"""`nbdist run` in a terminal."""

import json
import signal
import subprocess

import pytest

from tests.support import BIN, run_command, write_script

KEYS = """
    schema outcome cause confidence ranks stage location summary evidence fixes stages also checked
    freed
"""


def test_json_is_alone_on_standard_output(tmp_path):
    source = "import nbdist\nwith nbdist.stage('data'): print('hello')\nbreakpoint()"
    done = run_command("run", "--json", "--device", "cpu", write_script(tmp_path, source))
    verdict = json.loads(done.stdout)
    assert sorted(verdict) == sorted(KEYS.split())
    assert (done.returncode, verdict["outcome"], verdict["stages"]) == (0, "ok", ["data"])
    assert done.stderr.count("hello\n") == 2
    assert "✓ data" in done.stderr


def test_a_failure_exits_with_1_and_writes_a_report(tmp_path):
    script = write_script(tmp_path, "import os\nassert os.environ['RANK'] == '0', '<b>no</b>'")
    done = run_command("run", "--device", "cpu", "--report", tmp_path / "r.html", script)
    assert done.returncode == 1
    assert "user-error · rank 1" in done.stdout
    assert "&lt;b&gt;no" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize(
    "words", [["run"], ["run", "missing.py"], ["run", "-n", "x"], ["runn"], []]
)
def test_a_wrong_call_exits_with_2(words):
    done = run_command(*words)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr
    assert "Traceback" not in done.stderr


def test_a_terminated_run_still_gives_a_verdict(tmp_path):
    script = write_script(tmp_path, "import time\nprint('ready')\ntime.sleep(1000)")
    command = [BIN / "nbdist", "run", "--json", "-n", "1", "--device", "cpu", script]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as run:
        next(line for line in run.stderr if line == "ready\n")
        run.send_signal(signal.SIGTERM)
        assert json.loads(run.stdout.read())["cause"] == "external-signal"
    assert run.returncode == 1
