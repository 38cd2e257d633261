"""The GPU checks, through the real pynvml, on machines staged with the stand-in driver."""

import os

import pytest

from nbdist import doctor
from nbdist.machine import cuda
from tests.standins import nvml as standin
from tests.standins.nvml import GIB, FakeGpu

pytestmark = pytest.mark.usefixtures("cuda_torch")

STRANGER = 2**22 + 1


def causes(verdict):
    return [finding.cause for finding in (verdict, *verdict.also)]


def test_a_healthy_machine_is_not_accused(nvml):
    nvml.stage(
        FakeGpu(total=8 * GIB, used=GIB),  # it drives a desktop
        FakeGpu(mode=standin.EXCLUSIVE, capability=(8, 9)),
        FakeGpu(errors={"memory": standin.NOT_SUPPORTED, "processes": standin.NOT_SUPPORTED}),
        FakeGpu(processes={STRANGER: 47 * GIB}, capability=(6, 1)),  # not one of this launch's
        cuda=12020,
    )
    verdict = doctor("train.py --bf16", nproc=3)
    assert (verdict.outcome, verdict.summary) == (
        "ok",
        "This machine is ready for 3 ranks on CUDA.",
    )
    assert "memory unavailable (Not Supported)" in verdict.evidence[3]


def test_a_busy_gpu_names_its_holder_and_the_free_ones(nvml):
    nvml.stage(FakeGpu(), FakeGpu(processes={os.getpid(): 47 * GIB + 2**29}), FakeGpu())
    verdict = doctor("CUDA_VISIBLE_DEVICES=1,2 train.py")
    assert (verdict.outcome, causes(verdict), verdict.ranks) == ("failed", ["gpu-occupied"], [0])
    assert f"512 MiB of 48.0 GiB free; pid {os.getpid()} (" in verdict.evidence[1]
    assert "`-n 2 --env CUDA_VISIBLE_DEVICES=2,0`" in verdict.fixes[0]


@pytest.mark.parametrize(
    ("gpu", "line", "outcome", "cause", "evidence"),
    [
        (FakeGpu(used=30 * GIB), "train.py", "suspect", "gpu-occupied", "18.0 GiB of 48.0 GiB"),
        (
            FakeGpu(mode=3, processes={STRANGER: 1}),
            "train.py",
            "failed",
            "gpu-occupied",
            "exclusive",
        ),
        (FakeGpu(lost=True), "train.py", "failed", "gpu-hardware-fault", "GPU is lost"),
        (FakeGpu(capability=(7, 0)), "train.py", "failed", "arch-unsupported", "capability 7.0"),
        (FakeGpu(capability=(7, 5)), "train.py --bf16", "suspect", "arch-unsupported", "--bf16"),
        (FakeGpu(), "CUDA_VISIBLE_DEVICES=1 train.py", "failed", "no-gpu-visible", "no GPU 1"),
        (FakeGpu(), "CUDA_VISIBLE_DEVICES= train.py", "failed", "no-gpu-visible", "hides every"),
        (FakeGpu(), "CUDA_VISIBLE_DEVICES=0,1 train.py", "suspect", "no-gpu-visible", "no GPU 1"),
        (FakeGpu(), "torchrun --nproc_per_node 4 train.py", "failed", "too-many-ranks", "GPU 0"),
    ],
)
def test_one_fault_gives_one_finding(nvml, gpu, line, outcome, cause, evidence):
    nvml.stage(gpu)
    verdict = doctor(line)
    assert (verdict.outcome, causes(verdict)) == (outcome, [cause])
    assert evidence in "\n".join(verdict.evidence)
    assert verdict.fixes


def test_ranks_may_share_a_gpu_unless_its_compute_mode_forbids_it(nvml):
    nvml.stage(FakeGpu())
    assert doctor("train.py", nproc=2, share_gpu=True).outcome == "ok"
    nvml.stage(FakeGpu(mode=standin.EXCLUSIVE))
    verdict = doctor("train.py", nproc=2, share_gpu=True)
    assert (verdict.outcome, causes(verdict)) == ("failed", ["gpu-occupied"])
    assert "compute mode is exclusive" in verdict.summary


def test_bf16_that_is_turned_off_is_no_fault(nvml):
    nvml.stage(FakeGpu(capability=(7, 5)))
    assert doctor("train.py --bf16 False --output_dir out/bf16-run").outcome == "ok"


@pytest.mark.parametrize(
    ("driver", "evidence"),
    [
        ({"init": standin.UNKNOWN}, "NVML fails with error 999"),
        ({"cuda_init": standin.UNKNOWN}, "cuInit fails with error 999"),
        ({"cuda_init": standin.HANG}, "cuInit gives no answer"),
        ({"cuda": 11080}, "built for CUDA 12.8"),
    ],
)
def test_a_broken_driver_is_not_blamed_on_bf16(nvml, monkeypatch, driver, evidence):
    if standin.HANG in driver.values():
        monkeypatch.setattr(cuda, "TIME_LIMIT", 0.5)
    nvml.stage(FakeGpu(), **driver)
    verdict = doctor("train.py --bf16")
    assert causes(verdict) == ["driver-unavailable"]
    assert evidence in verdict.evidence[0]


def test_every_finding_is_reported_though_torch_sees_no_gpu(nvml, cuda_torch, held_port):
    cuda_torch(cuda=None, arches=None)
    nvml.stage(FakeGpu(processes={STRANGER: 30 * GIB}))
    verdict = doctor(f"torchrun --nproc-per-node 4 --master-port {held_port} train.py")
    assert causes(verdict) == ["no-gpu-visible", "too-many-ranks", "port-in-use", "gpu-occupied"]
    assert "CPU-only" in verdict.summary


def test_the_gpus_do_not_matter_to_a_run_that_asks_for_the_cpu(nvml):
    nvml.stage(FakeGpu(), init=standin.DRIVER_NOT_LOADED)
    assert doctor("train.py", device="cpu", nproc=4).outcome == "ok"
