"""nbdist beside torchrun and the other notebook tools, on 2 CPU ranks, through real kernels.

Run it with `make bench`, which gives it network and process namespaces of its own: some of the
peers listen on every interface, and one ends processes by name.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks import workloads
from tests.kernel import Kernel

BIN = Path(sys.executable).parent
SUM = "import torch, torch.distributed as dist; t = torch.ones(1); dist.all_reduce(t); print(t)"
SUMMED = "tensor([2.])"
INIT = "import torch.distributed as dist; dist.init_process_group('gloo')"
# By the luck of its heap's layout, a process otherwise returns up to 3 MB to the system each step.
STEADY_HEAP = (
    "GLIBC_TUNABLES=glibc.malloc.trim_threshold=1073741824:glibc.malloc.mmap_threshold=33554432"
)

Row = tuple[str, str]


@dataclass
class Tool:
    name: str
    load: str  # the cell that imports it
    launch: list[str]  # the cells that give it two ranks and their group
    prefix: str = ""  # what sends a cell to the ranks
    kernel: dict[str, object] = field(default_factory=dict)
    returns_early: bool = False  # its launch does, and a cell that comes too soon is lost


TOOLS = [
    Tool("nbdist", "%load_ext nbdist", ["%dist_launch -n 2 --device cpu"], "%%dist\n"),
    Tool("nbdistributed", "%load_ext nbdistributed", ["%dist_init -n 2"], returns_early=True),
    Tool(
        "jupyter-distributed",
        "pass",
        [INIT],
        kernel={
            "module": "jupyter_distributed.kernel",
            "env": {"JUPYTER_DISTRIBUTED_WORLD_SIZE": "2"},
        },
    ),
    Tool(
        "ipyparallel",
        "import ipyparallel",
        [
            "client = ipyparallel.Cluster(n=2).start_and_connect_sync()",
            "client.activate(); client[:].scatter('rank', [0, 1], flatten=True, block=True)",
            "%%px\nimport torch.distributed as dist\n"
            "dist.init_process_group('gloo', 'tcp://127.0.0.1:29400', rank=rank, world_size=2)",
        ],
        "%%px\n",
    ),
]


def timed(action: Callable[..., object], *args: object) -> float:
    began = time.perf_counter()
    action(*args)
    return time.perf_counter() - began


def torchrun(source: str) -> float:
    """Seconds until the script prints its first line."""
    Path("job.py").write_text(source)
    command = [BIN / "torchrun", "--nproc-per-node=2", "job.py"]
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as run:
        assert run.stdout is not None and run.stdout.readline()
        return time.perf_counter() - began


def notebook(source: str | None = None) -> Kernel:
    kernel = Kernel()
    kernel.check("%load_ext nbdist\nimport nbdist")
    if source is not None:
        Path("job.py").write_text(source)
        kernel.check("%dist_launch -n 2 --device cpu job.py")
    return kernel


def launches(repeats: int) -> Iterator[Row]:
    """A new kernel's own start is left out, except where the ranks start with it."""
    baseline = statistics.median(torchrun(f"{INIT}\n{SUM}") for _ in range(repeats))
    yield "To the first all_reduce: torchrun", f"{baseline:.2f} s"
    for tool in TOOLS:
        starts, loads = [], []
        for repeat in range(repeats):
            began = time.perf_counter()
            with Kernel(**tool.kernel) as kernel:
                loads.append(timed(kernel.check, tool.load))
                began = began if tool.kernel else time.perf_counter()
                for cell in tool.launch:
                    kernel.check(cell)
                if tool.returns_early:
                    wait_until_connected(kernel)
                printed = kernel.check(tool.prefix + SUM)
                assert SUMMED in printed, f"{tool.name} did not add up: {printed}"
                starts.append(time.perf_counter() - began)
                if repeat == 0:
                    wait_until_quiet(kernel)
                    count = 1000 if tool.name == "nbdist" else 50
                    cells, local = empty_cells(kernel, tool.prefix, count)
        start, cell = statistics.median(starts), statistics.median(cells)
        loaded = (start + statistics.median(loads)) / baseline
        yield (
            f"To the first all_reduce: {tool.name}",
            f"{start:.2f} s, {start / baseline:.2f} x; with its import {loaded:.2f} x",
        )
        yield f"Empty cell: {tool.name}", f"{cell * 1000:.1f} ms, {(cell - local) * 1000:+.1f} ms"
        if tool.name == "nbdist":
            growth = statistics.median(cells[-200:]) / statistics.median(cells[:200])
            yield "Empty cell: the last 200 of 1,000 against the first", f"{growth:.2f} x"


def wait_until_connected(kernel: Kernel) -> None:
    """Until both ranks have a connection to a port of the kernel's."""
    ports = {link.laddr.port for link in kernel.process.net_connections("tcp")}

    def is_connected(rank: psutil.Process) -> bool:
        return any(link.raddr and link.raddr.port in ports for link in rank.net_connections("tcp"))

    while sum(map(is_connected, kernel.process.children())) < 2:
        time.sleep(0.05)
    time.sleep(0.05)  # for ZeroMQ's handshake


def shell_launches(repeats: int) -> Iterator[Row]:
    """From the command's start until a rank prints, in a terminal."""
    Path("job.py").write_text(f"{INIT}\n{SUM}")
    Path("job.sh").write_text(f"{BIN}/torchrun --nproc-per-node 2 job.py | tee job.log")

    def until_summed(*command: object) -> float:
        began, words = time.perf_counter(), list(map(str, command))
        with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as run:
            assert run.stdout is not None and SUMMED.encode() in run.stdout.readline()
            seconds = time.perf_counter() - began
            run.stdout.read()
        return seconds

    plain, ours = ["bash", "job.sh"], [BIN / "nbdist", "run", "--device", "cpu", "bash", "job.sh"]
    pairs = [(until_summed(*plain), until_summed(*ours)) for _ in range(repeats)]
    alone, watched = map(statistics.median, zip(*pairs, strict=True))
    yield (
        "A shell script, to its first all_reduce",
        f"{watched:.2f} s against {alone:.2f} s without nbdist, {watched / alone:.2f} x",
    )


def empty_cells(kernel: Kernel, prefix: str, count: int) -> tuple[list[float], float]:
    """The cells' times, and the median of a plain kernel's, which runs one between each two."""
    with Kernel() as plain:
        pairs = [
            (timed(kernel.check, prefix + "pass"), timed(plain.check, "pass")) for _ in range(count)
        ]
    return [cell for cell, _ in pairs], statistics.median(local for _, local in pairs)


def restarts(repeats: int) -> Iterator[Row]:
    for model, source in [("distilgpt2", workloads.LORA), ("a tiny GPT-2", workloads.TINY_LORA)]:
        baseline = statistics.median(torchrun(source) for _ in range(repeats))
        with notebook(source) as kernel:
            kernel.check("%dist_step first_forward")
            times, rests = [], []
            for edit in range(repeats):
                wait_until_quiet(kernel)  # the user is editing
                Path("job.py").write_text(f"{source}\n# edit {edit}")
                times.append(timed(kernel.check, "%dist_restart first_forward"))
                own = kernel.check("sum(s.seconds for s in nbdist.current().state.ranks[0].stages)")
                rests.append(times[-1] - float(own))
        warm, ours = statistics.median(times), statistics.median(rests)
        yield (
            f"Edit and restart LoRA on {model}",
            f"{warm:.2f} s against {baseline:.1f} s, {baseline / warm:.0f} x faster; "
            f"the script's own stages take {warm - ours:.2f} s, and all else {ours:.2f} s",
        )


def overhead(repeats: int) -> Iterator[Row]:
    """The kernel and the node work during both copies' turns, so their share is given apart."""
    turns = str(12 * repeats)
    with beside_torchrun("nbdist", turns), notebook() as kernel:
        kernel.check(f"%dist_launch -n 2 --device cpu {STEADY_HEAP} job.py nbdist torchrun {turns}")
        kernel.check("%dist_step optimizer_step\n%dist_continue --background")
        beside = cpu_share([kernel.process, *kernel.process.children()], 10)
        kernel.check("nbdist.current().wait()")
    yield step_ratio("nbdist")
    yield "Kernel and node during training", f"{beside:.1%} of a core"
    traceml = [sys.executable, "-m", "traceml_ai.launcher.cli", "run", "job.py"]
    options = ["--nproc-per-node=2", "--master-port=29600", "--args", "peer", "torchrun", turns]
    with beside_torchrun("peer", turns):
        command = ["env", STEADY_HEAP, *traceml, *options, "traceml"]
        subprocess.run(command, check=True, capture_output=True)
    yield step_ratio("peer", "TraceML")


def beside_torchrun(name: str, turns: str) -> subprocess.Popen[bytes]:
    Path("job.py").write_text(workloads.TRAINING)
    for earlier in Path().glob("torchrun.*"):
        earlier.unlink()
    Path(f"{name}.0").touch()
    command = ["env", STEADY_HEAP, BIN / "torchrun", "--nproc-per-node=2", "job.py"]
    return subprocess.Popen([*command, "torchrun", name, turns], stderr=subprocess.DEVNULL)


def step_ratio(name: str, title: str = "nbdist") -> Row:
    tools, plain = (Path(f"{who}.seconds").read_text().split() for who in (name, "torchrun"))
    ratios = [float(a) / float(b) for a, b in zip(tools, plain, strict=True)]
    low, middle, high = statistics.quantiles(ratios)
    step = statistics.median(map(float, plain))
    return (
        f"A training step of {step * 1000:.0f} ms, against torchrun: {title}",
        f"{middle:.3f} x (quartiles {low:.3f} and {high:.3f})",
    )


def responses(_: int) -> Iterator[Row]:
    with Kernel() as kernel:
        yield "%load_ext nbdist", f"{timed(kernel.check, '%load_ext nbdist'):.2f} s"
        Path("job.py").write_text(INIT)
        launch = "%dist_launch -n 2 --device cpu job.py"
        yield "%dist_launch returning", f"{timed(kernel.check, launch):.2f} s"
        kernel.check("%dist_step")
        wait_until_quiet(kernel)
        family = family_of(kernel)
        before = gloo_seconds(family)
        paused = cpu_share(family, 15)
        gloo = (gloo_seconds(family) - before) / 15
        yield "Paused, all processes", f"{paused:.1%} of a core, of which gloo's polling {gloo:.1%}"
    with notebook(workloads.FLOOD) as kernel:
        before = kernel.process.memory_info().rss
        seconds = timed(kernel.check, "%dist_continue")
        growth = (kernel.process.memory_info().rss - before) / 2**20
        yield "A rank prints 200,000 lines", f"{seconds:.2f} s, kernel {growth:+.0f} MiB"


def family_of(kernel: Kernel) -> list[psutil.Process]:
    return [kernel.process, *kernel.process.children(recursive=True)]


def cpu_share(family: list[psutil.Process], seconds: float) -> float:
    def used() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in family if process.is_running())

    before = used()
    time.sleep(seconds)
    return (used() - before) / seconds


def gloo_seconds(family: list[psutil.Process]) -> float:
    """The CPU time of the thread that gloo has in each rank, with nbdist or without."""
    return sum(
        thread.user_time + thread.system_time
        for process in family
        for thread in process.threads()
        if Path(f"/proc/{thread.id}/comm").read_text().startswith("gloo")
    )


def wait_until_quiet(kernel: Kernel) -> None:
    for _ in range(60):
        if cpu_share(family_of(kernel), 1) < 0.2:
            return


MEASURES = {
    measure.__name__: measure
    for measure in (launches, shell_launches, restarts, overhead, responses)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="where the peers are installed")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=MEASURES, default=list(MEASURES))
    options = parser.parse_args()
    if set(psutil.net_if_addrs()) - {"lo"} or os.getpid() != 1:
        sys.exit("This needs namespaces of its own; run `make bench`.")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    os.environ |= {
        "PATH": f"{BIN}:{os.environ['PATH']}",
        "PYTHONPATH": str(options.peers.resolve()),
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
    }
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        print("| Measure | Result |\n|---|---|")
        for name in options.only:
            for measure, result in MEASURES[name](options.repeats):
                print(f"| {measure} | {result} |", flush=True)


if __name__ == "__main__":
    main()
