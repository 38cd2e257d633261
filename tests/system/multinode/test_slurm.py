"""Two machines under a real Slurm."""

import re
import sys

import pytest

import nbdist
from nbdist.api.cluster import core_of
from nbdist.launching.engines.slurm import explain_ending
from nbdist.views.text import status_text
from tests.standins.nvml import FakeGpu
from tests.support import BIN, marked_line
from tests.system.multinode import drills
from tests.system.multinode.drills import eventually, until
from tests.system.multinode.slurm import Slurm

ASK_AND_STOP = """
import sys, nbdist
with nbdist.open_run(sys.argv[1]) as held:
    print(sorted(held.eval("__import__('socket').gethostname()")))
"""


@pytest.fixture(scope="module")
def slurm(network):
    slurm = Slurm(network)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SLURM_CONF", str(slurm.config))
            yield slurm
    finally:
        slurm.close()


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    return drills.write_train(tmp_path_factory.mktemp("project"))


@pytest.fixture(scope="module")
def launch(network, slurm, script):
    def launch(**options):
        return core_of(
            nbdist.launch([script], engine="slurm", listen=network.notebook.address, **options)
        )

    return launch


@pytest.fixture(autouse=True)
def empty_queue(slurm):
    yield
    slurm.ask("scancel", "--partition=all")
    eventually(lambda: not slurm.ask("squeue", "-h"))


def allocate(slurm, *options):
    slurm.ask("salloc", "--no-shell", "--job-name=held", *options)
    return slurm.ask("squeue", "-h", "--name=held", "--states=R", "-o", "%i")


def test_a_step_of_the_notebooks_allocation_is_debugged(slurm, launch, script, monkeypatch):
    job = allocate(slurm, "--nodes=2")
    monkeypatch.setenv("SLURM_JOB_ID", job)
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "2")
    with launch(nproc=2, warm=True) as cluster:
        drills.steps(cluster)
        drills.fails_on_a_remote_rank(cluster, script)
        drills.hangs(cluster, script)
        drills.loses_a_node(cluster)
    eventually(lambda: not slurm.strays() and not slurm.ask("squeue", "-h", "--steps"))
    assert slurm.ask("squeue", "-h", "-o", "%i %T") == f"{job} RUNNING"


def submit(slurm, folder, line):
    """Returns the job's number, and a function that reads its log."""
    log, batch = folder / "job.log", folder / "job.sbatch"
    batch.write_text(f"#!/bin/bash\n#SBATCH --nodes 2\nsrun {BIN}/nbdist run {line}\n")
    job = slurm.ask("sbatch", "--parsable", f"--chdir={folder}", f"--output={log}", batch)
    eventually(log.exists)
    return job, log.read_text


def test_a_batch_job_that_hangs_is_held_and_then_diagnosed_from_its_recording(
    network, slurm, script, tmp_path
):
    launcher = f"{BIN}/torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint beta {script}"
    _, log = submit(slurm, tmp_path, f"--record a --hold 10 --env FAULT=hang {launcher}")
    eventually(lambda: "`nbdist stop " in log() or not slurm.ask("squeue", "-h"))
    asked = network.notebook.run(sys.executable, "-c", ASK_AND_STOP, tmp_path / "a", check=False)
    assert asked.stdout == "['alpha', 'beta']\n", asked.stderr + log()
    eventually(lambda: not slurm.ask("squeue", "-h") and not slurm.strays())
    verdict = nbdist.open_run(tmp_path / "a").why()
    assert (verdict.outcome, verdict.cause) == ("hung", "collective-mismatch")
    assert verdict.location.line == marked_line(script, "# <- hangs")
    assert verdict.summary in log()


def test_a_batch_job_that_slurm_ends_leaves_a_whole_recording(slurm, script, tmp_path):
    job, log = submit(slurm, tmp_path, f"--record a -n 1 --env FAULT=endless {script}")
    eventually(lambda: "first_backward" in log() or not slurm.ask("squeue", "-h"))
    slurm.ask("scancel", job)
    eventually(lambda: not slurm.ask("squeue", "-h") and not slurm.strays())
    recorded = nbdist.open_run(tmp_path / "a")
    assert (recorded.why().cause, core_of(recorded).is_whole) == ("external-signal", True), log()
    assert len(core_of(recorded).state.nodes) == 2


def test_a_queued_job_says_so_and_is_withdrawn_on_stop(slurm, launch):
    with launch(srun="--hold", hang_timeout=0.1) as cluster:
        until(cluster, lambda state: "JobHeldUser" in (state.join_status.queue or ""))
        assert re.search(r"Slurm has queued job \d+ \(JobHeldUser\)", status_text(cluster.state))
        assert cluster.why().outcome == "ok"
    eventually(lambda: not slurm.ask("squeue", "-h"))


def test_what_srun_refuses_is_the_verdict(launch):
    with launch(srun="--partition nowhere") as cluster:
        cluster.resume()
        verdict = cluster.why()
    assert verdict.cause == "rendezvous-failed"
    assert "invalid partition specified: nowhere" in verdict.summary


def test_the_granted_gpus_are_used_until_the_time_limit(slurm, launch, nvml, cuda_torch):
    nvml.stage(FakeGpu(), FakeGpu(), FakeGpu())
    allocate(slurm, "--nodelist=beta", "--gres=gpu:1")
    with launch(srun="-N 2 --gres gpu:2 --time 10") as cluster:
        until(cluster, lambda state: state.status == "paused")
        assert (cluster.spec.device, cluster.spec.nproc) == ("cuda", 4)
        visible = cluster.eval("__import__('os').environ['CUDA_VISIBLE_DEVICES']")
        assert visible == ["0,1", "0,1", "1,2", "1,2"]

        job = slurm.ask("squeue", "-h", "--name=nbdist", "-o", "%i")
        slurm.ask("scontrol", "update", f"JobId={job}", "EndTime=now+2")
        until(cluster, lambda state: state.verdict)
        assert re.fullmatch(
            rf"Slurm ended step {job}\.0 at its time limit\.", cluster.why().summary
        )
    eventually(lambda: not slurm.strays())


def test_a_node_gets_its_machines_share_of_an_allocation_with_a_task_for_each_gpu(
    slurm, launch, nvml, cuda_torch, monkeypatch
):
    nvml.stage(FakeGpu(), FakeGpu(), FakeGpu())
    request = ["--nodes=2", "--ntasks-per-node=2", "--cpus-per-task=2", "--gpus-per-task=1"]
    exported = allocate_and_read_variables(slurm, *request)
    # What Slurm exports and srun reads from 23.11 on.
    newer = {"SLURM_TRES_PER_TASK": "cpu=2,gres/gpu=1", "SRUN_CPUS_PER_TASK": "2"}
    for name, value in (exported | newer).items():
        monkeypatch.setenv(name, value)
    with launch() as cluster:
        until(cluster, lambda state: state.status == "paused")
        assert (cluster.spec.device, cluster.spec.nproc) == ("cuda", 4)
        environments = cluster.eval("dict(__import__('os').environ)")
    for env in environments:
        assert (env["CUDA_VISIBLE_DEVICES"], env["SLURM_CPUS_ON_NODE"]) == ("0,1", "4")
        assert "SLURM_TRES_PER_TASK" not in env


def allocate_and_read_variables(slurm, *options):
    """Those that a notebook started by salloc would inherit."""
    lines = slurm.ask("salloc", *options, "env").splitlines()
    eventually(lambda: not slurm.ask("squeue", "-h"))
    variables = dict(line.split("=", 1) for line in lines if line.startswith("SLURM_"))
    job = allocate(slurm, *options)
    return variables | {"SLURM_JOB_ID": job, "SLURM_JOBID": job}


@pytest.mark.parametrize(
    ("reason", "told"),
    [
        ("", "Slurm cancelled step 7.0."),
        (" DUE to SIGNAL Terminated", "Slurm cancelled step 7.0 due to signal terminated."),
        (" DUE TO PREEMPTION", "Slurm cancelled step 7.0 due to preemption."),
        (" DUE TO TIME LIMIT", "Slurm ended step 7.0 at its time limit."),
    ],
)
def test_every_versions_wording_of_a_cancellation(reason, told):
    said = f"error: *** STEP 7.0 ON alpha CANCELLED AT 2026-01-01T10:00:00{reason} ***\n"
    assert explain_ending(said, 143).detail == told
