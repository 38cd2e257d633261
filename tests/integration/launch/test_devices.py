import pytest

from nbdist.launching import LaunchOptions, LaunchRefused, resolve, shared_environment
from tests.standins.nvml import VERSION_MISMATCH, FakeGpu


@pytest.fixture(autouse=True)
def four_gpus(nvml, cuda_torch):
    nvml.stage(*[FakeGpu()] * 4)


@pytest.mark.parametrize(
    ("line", "device", "nproc"),
    [
        ("train.py", "cuda", 4),
        ("CUDA_VISIBLE_DEVICES=3,1,9,0 train.py", "cuda", 2),
        ("CUDA_VISIBLE_DEVICES= train.py", "cpu", 2),
        ("deepspeed --exclude localhost:0 train.py", "cuda", 3),
    ],
)
def test_one_rank_for_each_visible_gpu(line, device, nproc):
    spec = resolve(line, LaunchOptions())
    assert (spec.device, spec.nproc, spec.notices) == (device, nproc, ())


@pytest.mark.parametrize(
    ("line", "device", "cause"),
    [
        ("CUDA_VISIBLE_DEVICES=2 torchrun --nproc-per-node 4 train.py", "auto", "too-many-ranks"),
        ("CUDA_VISIBLE_DEVICES=4 train.py", "auto", "no-gpu-visible"),
        ("CUDA_VISIBLE_DEVICES=-1 train.py", "cuda", "no-gpu-visible"),
    ],
)
def test_a_refusal_carries_its_verdict(line, device, cause):
    with pytest.raises(LaunchRefused, match="--device cpu") as refusal:
        resolve(line, LaunchOptions(device=device))
    assert refusal.value.verdict.cause == cause


def test_a_cpu_only_torch_means_cpu_ranks(cuda_torch):
    cuda_torch(cuda=None)
    spec = resolve("train.py", LaunchOptions(nproc=8))
    assert (spec.device, spec.nproc) == ("cpu", 8)
    assert "CPU-only" in spec.notices[0]


def test_a_broken_driver(nvml):
    nvml.stage(FakeGpu(), init=VERSION_MISMATCH)
    assert "driver does not start" in resolve("train.py", LaunchOptions()).notices[0]
    with pytest.raises(LaunchRefused) as refusal:
        resolve("train.py", LaunchOptions(device="cuda"))
    assert refusal.value.verdict.cause == "driver-unavailable"


@pytest.mark.parametrize(("driver", "disabled"), [("535.104.05", "1"), ("550.40.07", None)])
def test_accelerates_workaround_for_rtx_40(nvml, driver, disabled):
    nvml.stage(*[FakeGpu(name="NVIDIA GeForce RTX 4090")] * 2, driver=driver)
    env = shared_environment(resolve("accelerate launch train.py", LaunchOptions()))
    assert (env.get("NCCL_P2P_DISABLE"), env["NCCL_SOCKET_IFNAME"]) == (disabled, "lo")
