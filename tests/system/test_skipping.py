"""What may skip in CI, where a skipped test would otherwise go unnoticed."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import write_script


def run_as_in_ci(*arguments, **variables):
    line = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *arguments]
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    env |= {"NBDIST_TESTS_HAVE_ALL_TOOLS": "1", **variables}
    root = Path(__file__).parents[2]
    return subprocess.run(line, cwd=root, env=env, capture_output=True, text=True)


def test_a_clone_without_the_public_logs_passes(tmp_path):
    done = run_as_in_ci(
        "tests/unit/diagnose/logs/test_public_logs.py", NBDIST_TESTS_PUBLIC_LOGS=str(tmp_path)
    )
    assert done.returncode == 0 and "2 skipped" in done.stdout, done.stdout


@pytest.mark.parametrize(
    ("marker", "variables"),
    [("browser", {}), ("gpu(count=99, shared=False)", {"SIMGPU_GPUS": "0"})],
    ids=["a missing tool", "a gpu test on the simulator"],
)
def test_any_other_skip_fails(tmp_path, marker, variables):
    source = f"import pytest\n@pytest.mark.{marker}\ndef test_it(): pytest.skip('no tool')\n"
    file = write_script(tmp_path, source, "test_it.py")
    done = run_as_in_ci("-c", "pyproject.toml", "-p", "tests.conftest", file, **variables)
    assert done.returncode == 1 and "may not skip here" in done.stdout, done.stdout
