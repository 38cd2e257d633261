import os
from pathlib import Path

import pytest

from nbdist.common.wording import counted
from nbdist.launching.sharing import SHARE_VARIABLE
from tests import ports
from tests.oldest import why_too_old
from tests.standins.nvml import nvml
from tests.standins.torch_build import cuda_torch
from tests.support import gpu_count

__all__ = ["cuda_torch", "nvml"]

SIMULATED = "SIMGPU_GPUS" in os.environ

ports.use_for_kernels()


@pytest.fixture(
    scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu(count=2))]
)
def device(request):
    """Runs a test on CPU ranks over gloo, and on two GPUs over NCCL."""
    return request.param


def pytest_configure():
    """Tests fill GPUs and look at who holds them, so each worker gets a simulated machine."""
    if SIMULATED and (worker := os.environ.get("PYTEST_XDIST_WORKER")):
        folder = Path(os.environ["SIMGPU_FOLDER"], worker)
        folder.mkdir(exist_ok=True)
        os.environ["SIMGPU_FOLDER"] = str(folder)


def pytest_collection_modifyitems(config, items):
    """CI has time for only the core of the tests on GPUs."""
    if os.environ.get("NBDIST_TESTS_EXHAUSTIVE"):
        return
    extra = [i for i in items if i.get_closest_marker("exhaustive") and i.get_closest_marker("gpu")]
    config.hook.pytest_deselected(items=extra)
    items[:] = [item for item in items if item not in extra]


def pytest_fixture_setup():
    """pytest names each test in the environment, which would make every warm start a cold one."""
    os.environ.pop("PYTEST_CURRENT_TEST", None)


def pytest_pyfunc_call():
    pytest_fixture_setup()


def pytest_runtest_setup(item):
    if reason := why_too_old(item.nodeid):
        pytest.skip(reason)
    if item.get_closest_marker("simulated") and not SIMULATED:
        pytest.skip("needs the simulated GPUs' switches or counters")
    os.environ.pop(SHARE_VARIABLE, None)
    for marker in item.iter_markers("gpu"):
        find_gpus(item, **marker.kwargs)


def find_gpus(item, count=1, shared=True):
    """Where there are too few, the test's ranks share them, unless it needs separate ones."""
    if gpu_count() >= count:
        return
    if gpu_count() == 0 or not shared:
        pytest.skip(f"needs {counted(count, 'CUDA GPU')}")
    os.environ[SHARE_VARIABLE] = "1"
    item.user_properties.append(("shared_gpu", True))


def may_skip(item):
    """CI installs every tool, so there only real GPUs and outside data may be missing."""
    if not os.environ.get("NBDIST_TESTS_HAVE_ALL_TOOLS") or item.get_closest_marker("outside_data"):
        return True
    return item.get_closest_marker("gpu") is not None and not SIMULATED


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and not hasattr(report, "wasxfail") and not may_skip(item):
        report.outcome, report.longrepr = "failed", f"may not skip here: {report.longrepr[2]}"
    return report
