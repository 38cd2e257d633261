"""nbdist works when it is installed away from the checkout."""

import json
import os
import site
import subprocess
import sys
import urllib.request
import venv
from pathlib import Path

import pytest

from tests.support import write_script
from tests.system.browser.lab import record_of

ROOT = Path(__file__).parents[2]

MAIN_JOB = """
    import nbdist, sys
    from nbdist.views.markup import asset
    assert nbdist.__file__.startswith(sys.prefix), nbdist.__file__
    assert asset("dashboard.js")
    with nbdist.launch(nproc=2, device="cpu") as cluster:
        print(cluster.eval("t = torch.tensor(rank + 1); dist.all_reduce(t); t"))
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def source(kind, folder):
    if kind == "git":
        if not (ROOT / ".git").exists():
            pytest.skip("needs a git checkout")
        return f"git+{ROOT.as_uri()}"
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_the_main_job_and_the_demo(kind, tmp_path):
    # The new environment borrows this one's libraries, but not its editable nbdist.
    venv.create(tmp_path / "env", symlinks=True)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    python, here = tmp_path / "env/bin/python", {"cwd": tmp_path, "env": env}
    install = ["install", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    run(python, "-m", "pip", *install, source(kind, tmp_path), **here)

    assert run(python, write_script(tmp_path, MAIN_JOB, "job.py"), **here) == "[3, 3]\n"

    env["JUPYTER_RUNTIME_DIR"] = env["JUPYTER_CONFIG_DIR"] = str(tmp_path / "jupyter_runtime_dir")
    options = ["--no-browser", "--ip=127.0.0.1", "--port=0", "--LabApp.extension_manager=readonly"]
    demo = [tmp_path / "env/bin/nbdist", "demo", *options]
    with (tmp_path / "lab.log").open("w") as log, subprocess.Popen(demo, stderr=log, **here) as lab:
        try:
            contents = "http://127.0.0.1:{port}/api/contents?token={token}"
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(contents.format_map(record_of(lab, tmp_path))) as reply:
                served = {entry["name"] for entry in json.load(reply)["content"]}
        finally:
            lab.terminate()
    assert {"01_step_through.ipynb", "finetune.py"} <= served
