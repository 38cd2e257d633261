"""The CUDA and NCCL path. One GPU is enough for all but the last test."""

import pytest

from tests.support import launch, write_script

SCRIPT = """
    import os, torch, torch.distributed as dist
    rank = int(os.environ["RANK"])
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2048, 2048).cuda())
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(3 + rank):
        loss = model(torch.randn(8, 2048, device="cuda")).square().mean()
        loss.backward()
        optimizer.step()
        loss.item()
"""
SUM = "t = torch.full((), rank + 1, device='cuda'); dist.all_reduce(t); t"


@pytest.mark.gpu
def test_a_rank_steps_on_its_gpu_and_restarts_warm(tmp_path):
    with launch(write_script(tmp_path, SCRIPT), nproc=1, device="cuda") as cluster:
        cluster.step()
        (rank,) = cluster.state.ranks
        assert rank.stages[-1].facts == {"backend": "nccl", "world size": "1", "device": "cuda:0"}
        cluster.step("first_forward")
        (before,) = cluster.eval("torch.cuda.memory_allocated()")
        cluster.step("first_backward")
        (after,) = cluster.eval("torch.cuda.memory_allocated()")
        assert rank.stages[-1].memory_change == after - before
        gradients, activations = 2049 * 2048 * 4, 2 * 8 * 2048 * 4  # backward frees the latter
        assert after - before > gradients - activations - 1024
        assert float(rank.stages[-1].facts["gradient norm"]) > 0
        assert rank.collectives[-1].enqueued
        assert rank.memory.gpu in {gpu.uuid for gpu in cluster.state.nodes[0].sample.gpus}
        cluster.restart("optimizer_step")
        assert cluster.state.ranks[0].warm
        assert cluster.eval(SUM) == [1]


@pytest.mark.gpu(count=2)
def test_an_nccl_hang_is_diagnosed_and_recovered(tmp_path):
    with launch(write_script(tmp_path, SCRIPT), device="cuda") as cluster:
        cluster.resume()
        assert (cluster.why().cause, cluster.why().ranks) == ("collective-mismatch", [0])
        cluster.interrupt()
        assert cluster.eval(SUM) == [3, 3]
