"""`nbdist explain` and `%dist_explain`."""

import json
import subprocess
import sys

from tests.support import run_command
from tests.unit.diagnose.logs.samples import traceback

LOG = traceback("KeyError: '<b>{label}</b>'", rank=1)


def test_json_and_report(tmp_path):
    (tmp_path / "a log").write_text(LOG)
    done = run_command("explain", "--report", "r.html", "a log", "--json", cwd=tmp_path)
    verdict = json.loads(done.stdout)
    assert (done.returncode, verdict["cause"], verdict["ranks"]) == (1, "user-error", [1])
    assert verdict["location"] == {"file": "train.py", "line": 12}
    assert "&lt;b&gt;{label}" in (tmp_path / "r.html").read_text()


def test_a_harmless_log_on_standard_input():
    done = run_command("explain", "-", input="step 1 loss 2.5\n")
    assert (done.returncode, "no failure" in done.stdout) == (0, True)


def test_refusals_are_one_line_and_lose_nothing(tmp_path):
    (tmp_path / "log.md").write_text(LOG)
    for words in (["gone.log"], ["-"], ["log.md", "--report", "./log.md"]):
        done = run_command("explain", "--json", *words, input="", cwd=tmp_path)
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert (tmp_path / "log.md").read_text() == LOG


def test_the_magic_reads_a_file_or_its_cell_without_torch(tmp_path):
    (tmp_path / "train.log").write_text(traceback("OSError: [Errno 28] No space left on device"))
    unread = "import sys; assert 'nbdist.diagnose.logs' not in sys.modules"
    cells = ["%load_ext nbdist", unread, "name = 'train.log'", "%dist_explain {name} --report r.md"]
    cells += [f"%%dist_explain\n{LOG}", "import sys; assert 'torch' not in sys.modules"]
    cells += ["%dist_explain train.log --json"]
    program = (
        "from IPython import InteractiveShell\n"
        f"for cell in {cells!r}: InteractiveShell.instance().run_cell(cell).raise_error()"
    )
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, cwd=tmp_path, check=True
    )
    assert "disk-full" in done.stdout.partition("KeyError")[0]
    assert json.loads(done.stdout.splitlines()[-1])["cause"] == "disk-full"
    assert "Rank 1 raised KeyError: '<b>{label}</b>'" in done.stdout
    assert "disk-full" in (tmp_path / "r.md").read_text()
