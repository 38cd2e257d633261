"""A small training script whose memory can be worked out by hand, and a cluster to rerun it on."""

from nbdist.operations.memory import memory_report
from tests.support import rerun

MIB = 2**20
WIDTH, LAYERS = 256, 4
LAYER_BYTES = 4 * (WIDTH * WIDTH + WIDTH)

SCRIPT = f"""
    import os
    import sys
    from contextlib import suppress

    import torch
    import torch.distributed as dist
    from torch import nn
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    wrapper, batch, twist = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    torch.manual_seed(0)
    layers = [nn.Sequential(nn.Linear({WIDTH}, {WIDTH}), nn.GELU()) for _ in range({LAYERS})]
    model = nn.Sequential(*layers, nn.Dropout(0.1)).to(device)
    layers[0].requires_grad_(twist != "frozen")
    if wrapper == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif wrapper == "fsdp1":
        model = FullyShardedDataParallel(model, device_id=device)
    elif wrapper == "fsdp2":
        for part in (*layers, model):
            fully_shard(part)
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(1 + dist.get_rank())
    if twist == "vast":
        torch.empty(2**58) if batch else bytearray(2**60)


    class Meter:
        history, total = [], 0

        def note(self, output):
            self.history.append(dict(output=output.detach()))  # <- history


    def noise(rows):
        return torch.randn(rows, {WIDTH}, device=device)


    def train(meter):
        joined, losses = torch.empty(0, {WIDTH}, device=device), []
        for step in range(8):
            rows = batch + 64 * step * (twist == "longer")
            output = model(noise(rows))  # <- forward
            loss = output.square().mean()
            loss = loss + 1
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            if on_gpu and step == 0:  # or NCCL lets go of DDP's first buckets at a random step
                with suppress(RuntimeError):  # the new backend has no such call
                    dist.group.WORLD._wait_for_pending_works()
            dist.all_reduce(torch.ones(100_000, device=device))
            if twist == "history":
                meter.note(output)
            elif twist == "cat":
                joined = torch.cat([joined, output.detach()])  # <- cat
            elif twist == "graph":
                meter.total += model(noise(rows)).sum()  # <- graph
        return losses


    losses = train(Meter())
"""


class Trainings:
    def __init__(self, cluster, script):
        self.cluster, self.script, self.device = cluster, script, cluster.spec.device

    def run(self, wrapper="ddp", batch=64, twist="none", limit=None, **options):
        limits = limit if isinstance(limit, dict) else {None: limit} if limit else {}
        options = {"device": self.device, "memory_limits": limits, **options}
        return rerun(self.cluster, self.script, wrapper, batch, twist, **options)

    def report(self, *args, **options):
        verdict = self.run(*args, **{"track_memory": True, **options})
        assert verdict.outcome == "ok", verdict
        return memory_report(self.cluster)
