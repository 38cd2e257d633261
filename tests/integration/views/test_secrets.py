"""No secret of a real run is in anything that a user may share."""

import json

import nbformat
import torch
from nbclient import NotebookClient

import nbdist
from tests.support import launch, run_command, write_script

SECRETS = {
    "variable": "q7Lw2made9up4Xk1",
    "flag": "made-up-9921",
    "config": "conf1g-made-up",
    "set by the script": "d0tenv-made-up",
    "named after it was printed": "l4ter-made-up",
}
SCRIPT = """
    import os, sys, trl
    import torch.distributed as dist
    dist.init_process_group("gloo")
    os.environ["SERVICE_PASSWORD"] = "pu-edam-vnet0d"[::-1]
    late = "pu-edam-ret4l"[::-1]
    print("first", late)
    dist.barrier()
    print(f"{'wandb_api_key':<24}", end="")
    dist.barrier()
    print(late)
    config = open("config.yaml").read().split()[-1]
    secrets = [os.environ["GH_TOKEN"], sys.argv[2], config, os.environ["SERVICE_PASSWORD"], late]
    print(*secrets)
    if dist.get_rank() == 1:
        raise PermissionError("refused " + " ".join(secrets))
"""
ARGUMENTS = ["--pwd", SECRETS["flag"], "--config", "config.yaml"]


def leaked(text):
    return [source for source, secret in SECRETS.items() if secret in text]


def prepare(folder, monkeypatch):
    write_script(folder, SCRIPT)
    write_script(folder, "__version__ = '0.0.7'", "trl.py")  # not the one that the kernel has
    (folder / "config.yaml").write_text(f"lr: 1\nhub_token: {SECRETS['config']}\n")
    monkeypatch.setenv("GH_TOKEN", SECRETS["variable"])
    monkeypatch.chdir(folder)


def test_the_state_and_its_events_hold_none_but_eval_gives_the_value(tmp_path, monkeypatch):
    prepare(tmp_path, monkeypatch)
    with launch("train.py", *ARGUMENTS) as cluster:
        entries = []
        cluster.listen(entries.append)
        cluster.resume()
        assert cluster.why().summary.endswith("refused *** *** *** *** ***")
        assert cluster.eval("secrets", [1]) == [list(SECRETS.values())]
        assert cluster.state.ranks[1].output.lines()[-3:] == [
            "first ***",
            f"{'wandb_api_key':<24}***",
            "*** *** *** *** ***",
        ]
        assert leaked(repr(cluster.state)) == []
        assert set(leaked(repr(entries))) <= {"named after it was printed"}
        report = nbdist.report(tmp_path / "run.html").read_text()
    assert leaked(report) == []
    assert f"torch {torch.__version__}, trl 0.0.7" in report


def test_the_saved_notebook_holds_none(tmp_path, monkeypatch):
    prepare(tmp_path, monkeypatch)
    monkeypatch.setenv("PASSED", SECRETS["flag"])
    cells = [
        "%load_ext nbdist",
        "%dist_launch -n 2 --device cpu train.py --pwd $PASSED --config config.yaml",
        "%dist_continue",
        "%%dist -r 1\nprint(secrets)\nsecrets",
        "%%dist -r 1\nraise KeyError(secrets)",
        "%dist_compare secrets",
        "%dist_stacks",
        "%dist_doctor",
        "%dist_status",
        "%dist_stop",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    NotebookClient(notebook, allow_errors=True, store_widget_state=True).execute()
    failed = [c.source for c in notebook.cells if any("ename" in output for output in c.outputs)]
    assert failed == [cells[4]]
    saved = nbformat.writes(notebook)
    assert "refused *** ***" in saved
    assert leaked(saved) == []


def test_the_command_passes_output_on_and_masks_its_verdict_and_report(tmp_path, monkeypatch):
    prepare(tmp_path, monkeypatch)
    options = ["--json", "--report", "run.md", "--device", "cpu", "-n", 2]
    done = run_command("run", *options, "train.py", *ARGUMENTS)
    assert json.loads(done.stdout)["ranks"] == [1]
    assert leaked(done.stdout + (tmp_path / "run.md").read_text()) == []
    assert " ".join(SECRETS.values()) in done.stderr
    assert "%dist" not in done.stdout and "%%dist" not in (tmp_path / "run.md").read_text()
