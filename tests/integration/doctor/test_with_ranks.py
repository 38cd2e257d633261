"""The parts of the check that involve real ranks, and its front ends."""

import json

import pytest
from IPython.core.interactiveshell import InteractiveShell

import nbdist
from nbdist.api.cluster import core_of
from nbdist.diagnose.doctor import quick_findings
from nbdist.launching import LaunchOptions
from nbdist.launching.resolution import draft
from nbdist.operations import collectives_check
from nbdist.operations.collectives_check import check_collectives
from nbdist.protocol.verdict import Verdict
from tests.ports import free_port
from tests.standins.nvml import GIB, UNKNOWN, FakeGpu
from tests.support import run_command


def test_the_command_on_a_healthy_machine():
    done = run_command("doctor", "--json", "--collectives", "--device", "cpu", "train.py")
    verdict = json.loads(done.stdout)
    assert (done.returncode, verdict["outcome"], verdict["cause"]) == (0, "ok", None)
    assert "all_reduce over gloo gave the right sum" in verdict["evidence"][-1]


def test_the_commands_statuses(cuda_torch, held_port):
    done = run_command("doctor", "--device", "cpu", f"MASTER_PORT={held_port}", "train.py")
    assert done.returncode == 1
    assert f"Port {held_port} is already in use" in done.stdout
    assert run_command("doctor", "missing.py").returncode == 2


def test_the_magic(nvml, cuda_torch, capsys):
    nvml.stage(FakeGpu())
    shell = InteractiveShell()
    nbdist.load_ipython_extension(shell)
    shell.run_line_magic("dist_doctor", "--collectives -n 4 train.py")
    shown = capsys.readouterr().out
    assert "4 ranks need a GPU each, but only 1 GPU is visible." in shown
    assert "all_reduce was not tried" in shown


def test_an_all_reduce_that_hangs(monkeypatch):
    stall = "import threading; threading.Event().wait()"
    script = collectives_check._SCRIPT.replace("dist.all_reduce(values)", stall)
    monkeypatch.setattr(collectives_check, "_SCRIPT", script)
    spec, _ = draft("", LaunchOptions(device="cpu", nproc=1, hang_timeout=0.5))
    verdict = check_collectives(spec)
    assert verdict.outcome == "hung"
    assert verdict.evidence[0].startswith("After 0.5 s, rank 0 is not past")


@pytest.mark.parametrize(
    ("needed", "summary"),
    [
        ({"NCCL_IB_DISABLE"}, "hangs, and NCCL_IB_DISABLE=1 fixes it"),
        ({"NCCL_IB_DISABLE", "NCCL_P2P_DISABLE"}, "NCCL_P2P_DISABLE=1 NCCL_IB_DISABLE=1 fixes it"),
        ({"A_NEW_CABLE"}, "no script of yours"),
    ],
)
def test_the_least_setting_that_mends_nccl_is_named(needed, summary):
    def attempt(spec):
        return Verdict(outcome="ok" if needed <= spec.env.keys() else "hung", summary="")

    verdict = check_collectives(draft("", LaunchOptions(device="cuda"))[0], attempt)
    assert verdict.cause == "nccl-transport"
    assert summary in verdict.summary


@pytest.mark.gpu(count=2)
def test_an_all_reduce_over_nccl():
    verdict = nbdist.doctor("train.py", collectives=True, nproc=2)
    assert "over NCCL gave the right sum" in verdict.evidence[-1]


def test_warnings_beside_a_launch(project, nvml):
    (project / "train.py").write_text('raise ValueError("Your setup doesn\'t support bf16/gpu.")')
    nvml.stage(FakeGpu(), init=UNKNOWN)

    with core_of(nbdist.launch(f"MASTER_PORT={free_port()} train.py", nproc=1)) as cluster:
        cluster.resume()
        cluster.wait_for(lambda state: state.verdict.cause == "driver-unavailable", timeout=60)
        assert [warning.cause for warning in cluster.state.warnings] == ["driver-unavailable"]
        assert (
            "At launch: In a fresh process, NVML fails with error 999" in cluster.why().evidence[-1]
        )

        def causes(holder):
            nvml.stage(FakeGpu(processes={holder: 40 * GIB}))
            return {finding.cause for finding in quick_findings(cluster.spec)}

        assert causes(holder=1) - causes(holder=cluster.state.ranks[0].pid) == {"gpu-occupied"}
        assert "port-in-use" not in causes(holder=1)
