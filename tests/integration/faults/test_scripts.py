"""Real ranks run each broken script, and then the script with the suggested fix."""

import shutil
from dataclasses import replace

import pytest

from tests.integration.faults.catalogue import FAULTS, SCRIPTS
from tests.replay import replayed
from tests.support import (
    cases_on_devices,
    marked_line,
    relaunch,
    rerun,
    shared_clusters,
    write_script,
)

BY_NAME = {fault.name: fault for fault in FAULTS}
ONLY_ON = {fault.name: fault.only_on for fault in FAULTS}
SEPARATE_GPUS = [
    *("no_set_device", "thread_without_device", "fixed_gpu", "model_on_two_gpus"),
    *("gpu_beyond_the_last", "device_ids_on_cpu"),
]
BOTH_BACKENDS = ["no_set_device", "thread_without_device", "killed", "barrier_in_finally"]
BLOCKING = {"CUDA_LAUNCH_BLOCKING": "1"}
CORE = [
    *(fault.name for fault in FAULTS if fault.only_on == "cuda"),
    *("list_index", "barrier_in_finally", "logged_error", "thread_then_hang", "segfault", "killed"),
    *("unused_on_one_rank", "marked_twice", "different_frozen_layer", "fsdp_bypassed"),
    *("double_input", "token_id", "label", "nan_crash", "nan_spreads", "fixed_world_size"),
    "last_kernel",
]


@pytest.fixture(scope="module")
def blocking_cluster_on():
    """A cluster of its own, since a change of variables makes a start cold."""
    with shared_clusters(SCRIPTS / "list_index.py", warm=True, env=BLOCKING) as cluster_on:
        yield cluster_on


def check_device_assert(cluster, fault):
    """The first verdict has the cause and the ranks, and its first fix leads to the rest."""
    relaunch(cluster, fault.script, wait=False)
    cluster.resume()
    cluster.wait_for(lambda state: set(fault.ranks) <= set(state.failed_ranks))
    verdict = cluster.why()
    assert (verdict.cause, sorted(verdict.ranks)) == (fault.cause, fault.ranks), verdict
    assert "--env CUDA_LAUNCH_BLOCKING=1" in verdict.fixes[0], verdict
    assert not [notice for notice in cluster.state.notices if "switched off" in notice]


@pytest.mark.parametrize(
    ("device", "name"), cases_on_devices(BY_NAME, CORE, ONLY_ON, SEPARATE_GPUS, BOTH_BACKENDS)
)
def test_a_fault_is_named_and_its_fix_works(cluster, blocking_cluster_on, device, name, tmp_path):
    fault, env = BY_NAME[name], {}
    if device == "cuda":
        fault = replace(fault, **fault.on_cuda)
    if device == "cuda" and fault.device_assert:
        check_device_assert(cluster, fault)
        cluster, env = blocking_cluster_on(device), BLOCKING
    with replayed(cluster):
        verdict = rerun(cluster, fault.script, nproc=fault.nproc, env=env)

    assert (verdict.cause, sorted(verdict.ranks)) == (fault.cause, fault.ranks), verdict
    assert (verdict.outcome, verdict.stage) == (fault.outcome, fault.stage), verdict
    assert verdict.location.file == str(fault.script)
    assert verdict.location.line == marked_line(fault.script)
    assert fault.says in "\n".join([verdict.summary, *verdict.evidence])
    assert fault.advice in "\n".join(verdict.fixes)
    assert not [notice for notice in cluster.state.notices if "switched off" in notice]
    if fault.edit is not None:
        source = fault.script.read_text()
        assert fault.edit[0] in source
        shutil.copy(SCRIPTS / "placement.py", tmp_path)
        fixed = write_script(tmp_path, source.replace(*fault.edit))
        after = rerun(cluster, fixed, nproc=fault.nproc, env=env)
        assert (after.outcome, cluster.state.status) == ("ok", "finished"), after
