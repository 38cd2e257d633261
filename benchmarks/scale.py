"""How nbdist bears many ranks: 64 real ones, and 1,024 replayed as events from 128 nodes.

    python benchmarks/scale.py [real | replay]

The replay comes from another process, through the encrypted channel on loopback. The kernel's
share is this process's CPU time over the time that passes, with a cell waiting and the dashboard
drawing. Each replayed rank prints a line and issues 200 NCCL collectives every second.
"""

import contextlib
import io
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path

import msgspec
import psutil
import zmq

import nbdist
from nbdist.api.cluster import core_of
from nbdist.common.units import size
from nbdist.machine.keys import KEY_VARIABLE, load_keys
from nbdist.protocol import commands as cmd
from nbdist.protocol import events as ev
from nbdist.protocol import framing, wire
from nbdist.protocol.nodes import Hello, NodeExiting, RemoteStart, Survey, Surveyed
from nbdist.protocol.records import Collective, Frame, Gpu, GpuProcess, Group, RankMemory
from nbdist.protocol.stages import STAGES
from nbdist.protocol.version import __version__
from nbdist.rank.core.status import CALLS_PER_BEAT, thinned
from nbdist.views.dashboard.display import Dashboard
from nbdist.views.text import status_text

MAX_SHARE, MAX_VERDICT_SECONDS, MAX_LINES = 0.2, 1.0, 40
REAL_RANKS, NODES, EACH = 64, 128, 8
CALLS_PER_SECOND, MEASURED_SECONDS, CULPRIT = 200, 15, 777
GIB = 2**30

TRAIN = """
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model(torch.randn(4, 8)).sum().backward()
optimizer.step()
"""
HERE = Frame("/home/user/project/train.py", 31, "main", "loss.backward()", user=True)
WORLD = Group("0", "0", tuple(range(NODES * EACH)), "nccl", 600)


def real(script: Path) -> bool:
    began = time.monotonic()
    with core_of(nbdist.launch([script], nproc=REAL_RANKS, device="cpu", warm=True)) as cluster:
        for _ in range(5):
            cluster.step()
            stage, now = cluster.state.common_stages[-1], time.monotonic()
            print(f"{REAL_RANKS} real ranks: {stage} after {now - began:.1f} s")
            began = now
        used = sum(psutil.Process(rank.pid).memory_full_info().pss for rank in cluster.state.ranks)
        print(f"{REAL_RANKS} real ranks: {size(used)} in all")
        return stage == "optimizer_step" and cluster.why().outcome == "ok"


class ReplayedNode:
    def __init__(self, context: zmq.Context, address: str, index: int) -> None:
        keys, self.socket = load_keys(), context.socket(zmq.DEALER)
        self.socket.curve_serverkey = keys.notebook.public
        self.socket.curve_publickey, self.socket.curve_secretkey = (
            keys.node.public,
            keys.node.secret,
        )
        self.socket.connect(f"tcp://{address}")
        hello = Hello(f"gpu-{index:03}", 1, index)
        self.socket.send_multipart([wire.HELLO, __version__.encode(), framing.encode(hello)])
        self.line, self.ranks = wire.Wire(), range(index * EACH, (index + 1) * EACH)
        self.started = self.ended = False

    def send(self, events: list[tuple[int | None, object]]) -> None:
        reports = [(1, rank, event) for rank, event in events]
        self.socket.send_multipart(self.line.wrap(framing.encode(reports)))

    def obey(self) -> None:
        frames = self.socket.recv_multipart()
        body = frames[0] == wire.DATA and self.line.unwrap(frames)
        match body and framing.decode(body, cmd.NodeCommand):
            case Survey():
                facts = {"torch": "2.13.0"}
                self.send([(None, Surveyed(EACH, None, None, facts, (), ("gpu-000", 29500)))])
            case RemoteStart():
                stages = [
                    ev.StageEnded(name, 1.0, GIB, {}) for name in STAGES if name != "generate"
                ]
                events = [ev.Ready(1, False), ev.Resumed(), ev.GroupJoined(WORLD), *stages]
                self.send([(rank, event) for rank in self.ranks for event in events])
                self.started = True
            case cmd.Deliver(ranks=ranks, command=command):
                self.send([(rank, ev.Answered(command["request"])) for rank in ranks])
            case cmd.Quit():
                self.send([(None, NodeExiting("it was told to quit"))])
                self.ended = True

    def second(self, step: int, calls: msgspec.Raw, *, blocked: bool = False) -> None:
        """As a node of a large run does, it sends its ranks' pulses along with each sample."""
        events: list[tuple[int | None, object]] = []
        for rank in self.ranks:
            memory = RankMemory(None, f"GPU-{rank}", 30 * GIB + rank + step, 40 * GIB, 35 * GIB)
            own = () if blocked and rank == CULPRIT else calls
            events.append((rank, ev.RankStatus(HERE, step, memory, own)))
            if blocked:
                events.append((rank, ev.RankStatus(HERE, step, memory, (), rank != CULPRIT)))
            else:
                events.append((rank, ev.Output(f"step {step}: loss {1 / step:.3f} on {rank}\n")))
        if blocked and CULPRIT in self.ranks:
            events.append((CULPRIT, ev.Finished()))
        gpus = tuple(
            Gpu(r % EACH, f"GPU-{r}", "H100", 80 * GIB, 41 * GIB, 39 * GIB, 97, (held,))
            for r in self.ranks
            for held in [GpuProcess(r, 41 * GIB, "python train.py", r)]
        )
        sample = ev.Sampled(1024 * GIB, 800 * GIB, dict.fromkeys(self.ranks, 4 * GIB), gpus)
        self.send([*events, (None, sample)])


def calls_of(step: int) -> msgspec.Raw:
    numbers = range((step - 1) * CALLS_PER_SECOND + 1, step * CALLS_PER_SECOND + 1)
    shared = {"enqueued": True, "origin": "FSDP", "where": HERE, "position": "training"}
    calls = tuple(
        Collective("0", n, "all_reduce", ((2**20,),), "bfloat16", **shared) for n in numbers
    )
    return msgspec.Raw(framing.encode(thinned(calls, max(4, CALLS_PER_BEAT // len(WORLD.ranks)))))


def play(address: str, hang: object, hung_at: object) -> None:
    """The nodes take turns through each second, as real ones that share no clock."""
    context, poller = zmq.Context(), zmq.Poller()
    nodes = {(node := ReplayedNode(context, address, i)).socket: node for i in range(NODES)}
    for socket in nodes:
        poller.register(socket, zmq.POLLIN)
    step, due = 0, time.monotonic()
    while not all(node.ended for node in nodes.values()):
        training = all(node.started for node in nodes.values()) and not hung_at.value
        step += training
        calls = calls_of(step or 1)
        if training and hang.is_set():
            for node in nodes.values():
                node.second(step, calls, blocked=True)
            hung_at.value, training = time.monotonic(), False
        for node in nodes.values():
            due = max(due + 1 / NODES, time.monotonic())
            while ready := poller.poll(max(0, due - time.monotonic()) * 1000):
                for socket, _ in ready:
                    nodes[socket].obey()
            if not node.ended:
                node.socket.send_multipart(node.line.beat())
            if training:
                node.second(step, calls)
    context.destroy(linger=2000)


def replay(script: Path) -> bool:
    spawning = multiprocessing.get_context("spawn")
    hang, hung_at = spawning.Event(), spawning.Value("d", 0.0)
    with core_of(nbdist.launch([script], nnodes=NODES)) as cluster:
        address = cluster.state.join_status.address
        player = spawning.Process(target=play, args=[address, hang, hung_at], daemon=True)
        player.start()
        with contextlib.redirect_stdout(io.StringIO()):  # there is no page to draw on
            Dashboard.of(cluster).show()
            cluster.resume(wait=False)
            cluster.wait_for(lambda state: state.ranks[-1].step > 2)
            cpu, began = time.process_time(), time.monotonic()
            cluster.wait(MEASURED_SECONDS)
            share = (time.process_time() - cpu) / (time.monotonic() - began)
            healthy = cluster.why().outcome == "ok"
            hang.set()
            cluster.wait(60)
            seconds = time.monotonic() - hung_at.value
            with cluster.lock:
                verdict, shown = cluster.why(), status_text(cluster.state).partition("Output:")[0]
            cluster.stop()
            time.sleep(0.5)  # for the dashboard's last drawing
    player.join(10)
    print(shown, end="\n\n")
    print(f"1,024 replayed ranks: the kernel takes {share:.1%} of a core (at most {MAX_SHARE:.0%})")
    print(f"The verdict comes {seconds:.2f} s after the last event (under {MAX_VERDICT_SECONDS} s)")
    print(
        f"The dashboard has {len(shown.splitlines())} lines above its output (at most {MAX_LINES})"
    )
    right = healthy and (verdict.outcome, verdict.ranks) == ("hung", [CULPRIT])
    quick = share < MAX_SHARE and seconds < MAX_VERDICT_SECONDS
    return right and quick and len(shown.splitlines()) <= MAX_LINES


def main() -> int:
    parts = [part for part in (real, replay) if sys.argv[1:] in ([], [part.__name__])]
    with tempfile.TemporaryDirectory() as folder:
        os.environ[KEY_VARIABLE] = f"{folder}/key"
        (script := Path(folder, "train.py")).write_text(TRAIN)
        results = [part(script) for part in parts]
    return int(not (results and all(results)))


if __name__ == "__main__":
    sys.exit(main())
