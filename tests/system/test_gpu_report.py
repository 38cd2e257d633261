"""The report of `make test-gpu`."""

import os
import socket
import subprocess
import sys

import pytest

from tests.gpu_report import CHECKS, ROOT, Result, render, without_secrets

FACTS = {"torch": "2.14.1", "driver": None, "GPUs": ["Tesla T4, 14.7 GiB, sm_75"]}


def make_report(file, *arguments, **variables):
    line = [sys.executable, "-m", "tests.gpu_report", "--output", file, *arguments]
    # The inner pytest is no worker, and may skip what needs a second GPU.
    ours = ("PYTEST_", "NBDIST_TESTS_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    return subprocess.run(line, cwd=ROOT, env=env | variables, capture_output=True, text=True)


def test_a_failed_check_is_a_disagreement_and_a_failed_test_is_not():
    results = [
        Result(f"{CHECKS}test_nccl.test_abort", "failed", "the output changed"),
        Result("tests.stepping.test_hang", "failed", "no verdict", shared=True),
    ]
    report = render(FACTS, results, 1, simulated=False)
    disagreements, failed_tests = report.split("## Failed tests")
    assert report.startswith("# nbdist on real GPUs") and "driver: unknown" in report
    assert "the output changed" in disagreements and "no verdict" not in disagreements
    assert "no verdict" in failed_tests and "the output changed" not in failed_tests


def test_an_interrupted_run_says_so():
    assert "incomplete" in render(FACTS, [], 2, simulated=False)


def test_secrets_and_names_are_masked(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0f3a9c77d1")
    text = f"key 0f3a9c77d1 refused on {socket.gethostname()} in /home/ada/x.py"
    assert without_secrets(text) == "key *** refused on HOST in /home/USER/x.py"


def test_without_a_gpu_there_is_no_report(tmp_path):
    done = make_report(tmp_path / "report.md", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1 and "sees no GPU" in done.stderr
    assert not (tmp_path / "report.md").exists()


@pytest.mark.gpu
@pytest.mark.simulated
def test_one_simulated_gpu_is_shared_and_called_simulated(tmp_path):
    chosen = ["tests/standins/gpu/checks", "-k", "holds_its_stream or do_not_mix"]
    done = make_report(tmp_path / "report.md", *chosen, CUDA_VISIBLE_DEVICES="0")
    assert done.returncode == 0, done.stdout + done.stderr
    report = (tmp_path / "report.md").read_text()
    assert report.startswith("# nbdist on simulated GPUs")
    assert "checks: 1 passed, 0 failed, 1 skipped" in report
    assert "(sharing a GPU)" in report and "(needs 2 CUDA GPUs)" in report
