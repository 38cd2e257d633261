import functools
import os
import subprocess
import sys

import pytest

from tests.oldest import why_too_old
from tests.standins.nvml import nvml
from tests.standins.torch_build import cuda_torch

__all__ = ["cuda_torch", "nvml"]


@functools.cache
def gpu_count():
    count = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    return int(subprocess.run(count, capture_output=True, text=True, check=True).stdout)


@pytest.fixture(
    scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu(count=2))]
)
def device(request):
    """Runs a test on CPU ranks over gloo, and on two GPUs over NCCL."""
    return request.param


def pytest_fixture_setup():
    """pytest names each test in the environment, which would make every warm start a cold one."""
    os.environ.pop("PYTEST_CURRENT_TEST", None)


def pytest_pyfunc_call():
    pytest_fixture_setup()


def pytest_runtest_setup(item):
    if reason := why_too_old(item.nodeid):
        pytest.skip(reason)
    if item.get_closest_marker("simulated") and "SIMGPU_GPUS" not in os.environ:
        pytest.skip("needs the simulated GPUs' switches or counters")
    marker = item.get_closest_marker("gpu")
    if marker and gpu_count() < (needed := marker.kwargs.get("count", 1)):
        pytest.skip(f"needs {needed} CUDA GPU{'s' * (needed > 1)}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """CI installs every tool, so there only hardware and outside data may be missing."""
    report = yield
    strict = os.environ.get("NBDIST_TESTS_HAVE_ALL_TOOLS") and not item.get_closest_marker("gpu")
    if strict and report.skipped and "shared" not in str(report.longrepr[2]):
        report.outcome, report.longrepr = "failed", f"may not skip here: {report.longrepr[2]}"
    return report
