"""What ranks that outnumber the GPUs are told. stepping/test_shared_gpu.py runs them."""

import pytest

from nbdist.cli.options import Parser, add_launch_options, launch_options, parse
from nbdist.launching import (
    LaunchOptions,
    LaunchRefused,
    plan_ranks,
    resolve,
    shared_environment,
    split_line,
)
from nbdist.launching.multinode import settled
from nbdist.launching.resolution import with_options
from tests.standins.nvml import FakeGpu


@pytest.fixture(autouse=True)
def two_gpus(nvml, cuda_torch):
    nvml.stage(FakeGpu(), FakeGpu())


def launch_of(line):
    parser = Parser()
    add_launch_options(parser)
    options, command = parse(parser, split_line(line))
    return resolve(command, launch_options(options))


def each_ranks(spec, name):
    return " ".join(plan.env.get(name, "-") for plan in plan_ranks(spec))


def test_ranks_are_laid_out_as_hosts_with_a_gpu_for_each_rank():
    spec = launch_of("--share-gpu -n 5 train.py")
    assert each_ranks(spec, "RANK") == "0 1 2 3 4"
    assert each_ranks(spec, "LOCAL_RANK") == "0 1 0 1 0"
    assert each_ranks(spec, "LOCAL_WORLD_SIZE") == "2 2 2 2 1"
    assert each_ranks(spec, "GROUP_RANK") == "0 0 1 1 2"
    assert each_ranks(spec, "GROUP_WORLD_SIZE") == "3 3 3 3 3"
    assert each_ranks(spec, "NCCL_HOSTID") == "nbdist-0 nbdist-0 nbdist-1 nbdist-1 nbdist-2"
    assert shared_environment(spec)["NCCL_NET"] == "Socket"


def test_the_local_rank_flag_names_the_gpu_too():
    spec = launch_of("--share-gpu deepspeed --num_gpus 3 train.py")
    assert [plan.program.args[0][-1] for plan in plan_ranks(spec)] == ["0", "1", "0"]
    assert each_ranks(spec, "CROSS_RANK") == "0 0 1"


@pytest.mark.parametrize("line", ["train.py", "-n 1 train.py", "--device cpu -n 3 train.py"])
def test_nothing_changes_unless_the_ranks_outnumber_the_gpus(line):
    plain, allowed = launch_of(line), launch_of(f"--share-gpu {line}")
    assert plan_ranks(allowed) == plan_ranks(plain)
    assert shared_environment(allowed) == shared_environment(plain)


def test_the_refusals_advice_can_be_pasted():
    line = "torchrun --nproc-per-node 4 train.py"
    with pytest.raises(LaunchRefused) as refusal:
        launch_of(line)
    (advised,) = [fix.split("`")[1] for fix in refusal.value.verdict.fixes if "share" in fix]
    spec = launch_of(f"{advised} {line}")
    assert (spec.device, spec.nproc, spec.shared_gpus) == ("cuda", 4, 2)


def test_one_gpu_gets_two_ranks_unless_a_count_is_given():
    assert launch_of("--share-gpu CUDA_VISIBLE_DEVICES=1 train.py").nproc == 2
    assert launch_of("--share-gpu -n 1 CUDA_VISIBLE_DEVICES=1 train.py").nproc == 1


def test_the_variable_allows_it_too(monkeypatch):
    monkeypatch.setenv("NBDIST_SHARE_GPU", "1")
    assert launch_of("-n 3 train.py").shared_gpus == 2


def test_a_search_with_more_ranks_still_shares():
    spec = with_options(launch_of("--share-gpu train.py"), LaunchOptions(nproc=3))
    assert spec.shared_gpus == 2


def test_no_gpu_is_none_to_share():
    with pytest.raises(LaunchRefused) as refusal:
        launch_of("--share-gpu -n 2 CUDA_VISIBLE_DEVICES=7 train.py")
    assert refusal.value.verdict.cause == "no-gpu-visible"


def test_several_machines_keep_their_network_and_have_no_host_in_common():
    spec = settled(launch_of("--share-gpu --nnodes 2 train.py"), [1, 1])
    assert each_ranks(spec, "LOCAL_RANK") == "0 0 0 0"
    assert each_ranks(spec, "NCCL_HOSTID") == "nbdist-0 nbdist-1 nbdist-2 nbdist-3"
    assert "NCCL_NET" not in shared_environment(spec)
