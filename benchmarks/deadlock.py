"""The time from a deadlock to its verdict, on GPUs where there are some and else on the CPU.

python -m benchmarks.deadlock
"""

import statistics
import tempfile
import time
from pathlib import Path

import nbdist

RUNS = 5
TIMEOUTS = {"cpu": 1800, "cuda": 600}  # seconds, after which torch itself gives up

SCRIPT = """
import os, torch, torch.distributed as dist

on_gpu = torch.cuda.is_available()
if on_gpu:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if on_gpu else "gloo")
value = torch.ones(1, device="cuda" if on_gpu else "cpu")
dist.all_reduce(value)
value.item()
breakpoint()
dist.barrier() if dist.get_rank() else dist.broadcast(value, 1)
value.item()
"""


def measure(cluster: nbdist.Cluster) -> float:
    cluster.restart()
    cluster.resume()
    time.sleep(1)
    began = time.perf_counter()
    cluster.resume()
    seconds = time.perf_counter() - began
    assert cluster.why().cause == "collective-mismatch", cluster.why()
    return seconds


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "job.py")
        script.write_text(SCRIPT)
        with nbdist.launch([str(script)], nproc=2, warm=False) as cluster:
            seconds = statistics.median(measure(cluster) for _ in range(RUNS))
            device = cluster.eval("value.device.type", ranks=[0])[0]
    ratio = TIMEOUTS[device] / seconds
    print(
        f"| Deadlock to verdict on {device} | {seconds:.2f} s, {ratio:.0f} x before the timeout |"
    )


if __name__ == "__main__":
    main()
