"""States of runs, folded from events written out here."""

from nbdist.protocol import events as ev
from nbdist.protocol.records import Collective, Error, Frame, Gpu, GpuProcess, RankMemory
from nbdist.protocol.verdict import Location, Verdict
from nbdist.state import RankState, RunState, Wait

MIB, GIB = 2**20, 2**30
SET_UP = ("init_process_group", "model_load", "lora_wrap", "distribute")
ALL_REDUCE = Collective("world", 7, "all_reduce")


def line(number, file="train.py", code="loss = model(**batch).loss"):
    return Frame(f"/home/ada/project/{file}", number, "main", code, user=True)


def library(package, function="forward"):
    return Frame(f"/env/lib/site-packages/{package}/module.py", 100, function, "return f(x)")


def started(ranks=2, device="cpu", per_node=8, command="train.py"):
    state = RunState("train.py", command, device, [RankState(rank) for rank in range(ranks)])
    for rank in range(ranks):
        node = rank // per_node
        if node not in state.nodes:
            state.apply(ev.Joined(f"node{node}", 1, "1"), 0.0, node=node)
        state.apply(ev.Spawned(1000 + rank, f"/logs/rank{rank}.log"), 0.0, rank=rank, node=node)
        state.apply(ev.Ready(1000 + rank, warm=False), 0.0, rank=rank, node=node)
    send(state, ev.Resumed())
    return state


def send(state, *events, to=None):
    for rank in range(len(state.ranks)) if to is None else to:
        for event in events:
            state.apply(event, state.now, rank=rank, node=state.ranks[rank].node)


def complete(state, stage, seconds=0.5, change=MIB, to=None, **facts):
    send(state, ev.StageBegan(stage), ev.StageEnded(stage, seconds, change, facts), to=to)


def fail(state, rank, kind="ValueError", message="bad batch", position="first_forward"):
    frames = (line(41), library("torch"), library("peft"), library("torch", "linear"))
    send(state, ev.Failed(Error(kind, message, frames), position), to=[rank])


def sample(state, resident, gpus=(), after=0.5):
    used = resident if isinstance(resident, dict) else dict.fromkeys(state_ranks(state), resident)
    state.apply(ev.Sampled(16 * GIB, 9 * GIB, used, tuple(gpus)), state.now + after)


def state_ranks(state):
    return range(len(state.ranks))


def hold(state, rank, tensors, limit=None):
    memory = RankMemory(None, f"GPU-{rank}", tensors, tensors + GIB, tensors, limit)
    send(state, ev.RankStatus(line(41), 0, memory), to=[rank])


def gpu(index, tensors, *others):
    """The GPU of the rank with the same index: 1 GiB of cache and 400 MiB of context."""
    processes = (GpuProcess(1000 + index, tensors + GIB + 400 * MIB, "python", index), *others)
    used = sum(process.used for process in processes)
    return Gpu(index, f"GPU-{index}", "A40", 48 * GIB, used, 48 * GIB - used, 87, processes)


def occupied_gpu():
    """Four ranks on CUDA; rank 2 shares its GPU with a server and runs out."""
    state = started(4, "cuda", command="HF_TOKEN=hunter2hunter2 torchrun train.py --batch-size 8")
    server = GpuProcess(8812, 33 * GIB, "python serve.py --port 80")
    for stage, amounts in zip(SET_UP, ([0], [2, 5, 9, 12], [12.2], [12.6, 12.6]), strict=True):
        for amount in amounts:
            tensors = int(amount * GIB)
            for rank in range(4):
                hold(state, rank, tensors)
            sample(state, GIB, [gpu(i, tensors, *[server] * (i == 2)) for i in range(4)])
        complete(state, stage, len(amounts) / 2)
    complete(state, "first_forward", 0.8, to=[0, 1, 3])
    send(state, ev.StageBegan("first_backward"), to=[0, 1, 3])
    fail(state, 2, "OutOfMemoryError", "CUDA out of memory.")
    state.waits = [Wait((0, 1, 3), ALL_REDUCE, (2,), 4.0)]
    state.verdict = Verdict(
        outcome="failed",
        cause="gpu-occupied",
        ranks=[2],
        stage="first_forward",
        location=Location("/home/ada/project/train.py", 41),
        summary="Rank 2 ran out of memory because another process holds 33 GiB of GPU 2.",
        evidence=["pid 8812 was there before launch.", "The other ranks peak at 14.1 GiB."],
        fixes=["Set `CUDA_VISIBLE_DEVICES=0,1,3` with 3 ranks, or stop pid 8812."],
    )
    return state
