"""Healthy scripts that accelerate ships. They check their own numbers."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support import cases_on_devices, run_command

SCRIPTS = Path(find_spec("accelerate").origin).parent / "test_utils" / "scripts"
NAMES = ["test_sync", "test_ops", "test_ddp_comm_hook", "test_merge_weights"]
ONLY_ON = dict.fromkeys(["test_ddp_comm_hook", "test_merge_weights"], "cuda")


@pytest.mark.parametrize(("device", "name"), cases_on_devices(NAMES, only_on=ONLY_ON))
def test_a_script_of_accelerate_is_not_accused(device, name, tmp_path):
    options = [
        "--json",
        "--device",
        device,
        "-n",
        2,
        "--env",
        f"ACCELERATE_USE_CPU={device == 'cpu'}",
    ]
    done = run_command("run", *options, SCRIPTS / f"{name}.py", cwd=tmp_path)
    verdict = json.loads(done.stdout)
    assert (done.returncode, verdict["outcome"]) == (0, "ok"), done.stderr
    assert "init_process_group" in verdict["stages"]
    assert "switched off" not in done.stderr
