"""What many tests share: running real ranks, and reading what came of it."""

import contextlib
import functools
import json
import os
import subprocess
import sys
import textwrap
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.version import Version

import nbdist
from nbdist.api.cluster import core_of
from nbdist.launching import LaunchOptions, resolve
from nbdist.launching.sharing import SHARE_VARIABLE

TORCH_FROM_2_16 = Version(version("torch")).release >= (2, 16)
BIN = Path(sys.executable).parent
TORCHRUN = [BIN / "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]

BACKENDS = {"cpu": "gloo", "cuda": "nccl"}

# For a script that has imported os and torch. A launch on the CPU hides every GPU from it.
CHOOSE_DEVICE = """\
device, backend = torch.device("cpu"), "gloo"
if torch.cuda.is_available():
    device, backend = torch.device("cuda", int(os.environ["LOCAL_RANK"])), "nccl"
    torch.cuda.set_device(device)
"""

# For a test whose fixtures take `device`, though GPUs could make no difference to it.
cpu_only = pytest.mark.parametrize("device", ["cpu"])


@functools.cache
def gpu_count():
    count = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    return int(subprocess.run(count, capture_output=True, text=True, check=True).stdout)


def need_gpus(device, count, shared=True):
    """For a test with more ranks than the two GPUs that the `device` fixture asks for."""
    if device != "cuda" or gpu_count() >= count:
        return
    if not shared:
        pytest.skip(f"needs {count} CUDA GPUs")
    os.environ[SHARE_VARIABLE] = "1"  # conftest.py takes it away before the next test


def write_script(folder, source, name="train.py"):
    path = Path(folder, name)
    path.write_text(textwrap.dedent(source).lstrip("\n"), encoding="utf-8")
    return path


def launch(script, *args, nproc=2, **options):
    """The core of the new cluster, which shows more of the run than its handle does."""
    options.setdefault("device", "cpu")
    return core_of(nbdist.launch([str(script), *map(str, args)], nproc=nproc, **options))


@contextlib.contextmanager
def shared_clusters(script, *args, **options):
    """Gives one cluster for each device, which runs the script when a test first asks for it."""
    with contextlib.ExitStack() as clusters:

        @functools.cache
        def cluster_on(device):
            cluster = clusters.enter_context(launch(script, *args, device=device, **options))
            cluster.resume()
            return cluster

        yield cluster_on


def cases_on_devices(names, core=(), only_on=None, separate_gpus=(), both_backends=()):
    """Parameters for `device, name`. On GPUs, CI runs only the names in `core`.

    The ranks of those in `separate_gpus` cannot share a GPU. Those in `both_backends` run on
    torch's new NCCL backend too.
    """
    assert set(core) <= set(names)
    cases = [pytest.param("cpu", name) for name in names]
    for name in names:
        extra = [] if name in core else [pytest.mark.exhaustive]
        if name in both_backends:
            extra.append(pytest.mark.nccl)
        gpus = pytest.mark.gpu(count=2, shared=name not in separate_gpus)
        cases.append(pytest.param("cuda", name, marks=[gpus, *extra]))
    only_on = only_on or {}
    return [case for case in cases if only_on.get(case.values[1]) in (None, case.values[0])]


def run_command(*words, **options):
    return subprocess.run(
        [BIN / "nbdist", *map(str, words)], capture_output=True, text=True, check=False, **options
    )


def run_json(script, *args, nproc=2):
    """The verdict of `nbdist run --json`."""
    done = run_command("run", "--json", "--device", "cpu", "-n", nproc, script, *args)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


def marked_line(script, marker="# <- here"):
    """The number of the line that a broken script marks as its fault."""
    lines = Path(script).read_text().splitlines()
    (number,) = [n for n, line in enumerate(lines, 1) if marker in line]
    return number


def relaunch(cluster, script, *args, nproc=2, wait=True, **options):
    """Hold another script before its first line, by default on the cluster's own device.

    Scripts with the same imports are forked warm, which takes a fraction of a second.
    """
    options = LaunchOptions(nproc=nproc, **{"device": cluster.spec.device, "warm": True, **options})
    need_gpus(options.device, nproc)
    cluster.restart(spec=resolve([str(script), *map(str, args)], options), wait=wait)


def rerun(cluster, script, *args, nproc=2, **options):
    """Run another script to its end on a cluster that is up, and return the verdict."""
    relaunch(cluster, script, *args, nproc=nproc, wait=False, **options)
    cluster.resume()
    # A failure returns at once; the verdict is whole when every rank has come to rest.
    cluster.wait_for(
        lambda state: (
            state.status == "hung"
            or all(not rank.busy or rank.rank in state.waiting for rank in state.ranks)
        ),
        timeout=30,
    )
    return cluster.why()
