"""Healthy scripts give the same numbers, files and exit status under nbdist as under torchrun."""

import contextlib
import functools
from pathlib import Path

import pytest

from tests.integration.differential.torchrun import torchrun_on
from tests.support import TORCH_FROM_2_16, cases_on_devices, gpu_count, rerun, shared_clusters

SCRIPTS = Path(__file__).with_name("scripts")
NAMES = sorted({path.stem for path in SCRIPTS.glob("*.py")} - {"job", "libraries"})

CORE = ["caught_timeout", "flops_on_meta", "offloaded_shards", "own_modes", "traced", "uneven_join"]
ONLY_ON = {
    # The simulated GPUs cannot run these, with or without nbdist.
    **dict.fromkeys(["profiled", "scripted", "sparse_gradients"], "cpu"),
    "optimizer_in_backward": "cuda",
}
if TORCH_FROM_2_16:  # which has no torch.jit.trace or script
    ONLY_ON |= dict.fromkeys(["scripted", "traced"], "neither")
# These run again while tensor bytes are counted, since they meet that mode of torch's dispatcher.
COUNTED = {
    *("activation_checkpointing", "comm_hooks", "compiled_fullgraph", "control_flow", "exported"),
    *("fake_tensors", "flops_on_meta", "fx_graphs", "own_modes", "per_sample_gradients"),
    *("scripted", "sparse_gradients", "traced", "uneven_join"),
}


@pytest.fixture(scope="module")
def torchrun_for():
    with contextlib.ExitStack() as launchers:
        yield functools.cache(lambda device: launchers.enter_context(torchrun_on(device)))


@pytest.fixture
def torchrun(torchrun_for, device):
    if device == "cuda" and gpu_count() < 2:
        pytest.skip("torchrun's ranks cannot share a GPU")
    return torchrun_for(device)


@pytest.fixture(scope="module")
def cluster_on():
    with shared_clusters(SCRIPTS / "libraries.py", nproc=1, warm=True) as cluster_on:
        yield cluster_on


@pytest.fixture
def cluster(cluster_on, device):
    return cluster_on(device)


def files_in(folder):
    """Of a file that has times or random ids in it, only the name."""
    files = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    return {name: "varies" in name or path.read_bytes() for name, path in files.items()}


def run_unaccused(cluster, *command, **options):
    verdict = rerun(cluster, *command, **options)
    assert (verdict.outcome, cluster.state.status) == ("ok", "finished"), verdict.summary
    assert not [text for text in cluster.state.notices if "switched off" in text or "bug" in text]


@pytest.mark.parametrize(("device", "name"), cases_on_devices(NAMES, CORE, ONLY_ON))
def test_a_healthy_script_is_neither_changed_nor_accused(cluster, torchrun, tmp_path, name):
    script = SCRIPTS / f"{name}.py"
    with torchrun.running(script, tmp_path / "torchrun") as statuses:
        run_unaccused(cluster, script, tmp_path / "nbdist")
    expected = files_in(tmp_path / "torchrun")
    assert statuses == [0, 0]
    assert expected["rank0.txt"]
    assert files_in(tmp_path / "nbdist") == expected
    # nbdist has kept watching. It cannot see a forward that is inside a compiled function.
    assert "first_backward" in cluster.state.common_stages
    assert "first_forward" in cluster.state.common_stages or name == "compiled_fullgraph"
    if name in COUNTED:
        counting = {"memory_limits": {None: 2**30}, "track_memory": True}
        run_unaccused(cluster, script, tmp_path / "counted", **counting)
        assert files_in(tmp_path / "counted") == expected
