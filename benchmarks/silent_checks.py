"""What the checks for silent faults cost a training step, and the judge at 1,024 ranks.

Run it as `python benchmarks/silent_checks.py`. Two runs differ by more than the 0.5% that is at
stake, so each rank times the checks' hooks and its whole steps side by side, in CPU time.
"""

import os
import statistics
import sys
import time
import timeit

import nbdist
from nbdist.api.cluster import core_of

STEPS = 70
SETTLED = 20  # by then the first steps are over, and the credit for whole gradients is spent
TARGET = 0.005
RANKS = 1024


def train() -> tuple[list[float], list[float]]:
    import torch

    from nbdist.rank.core.runtime import Runtime

    spent = [0.0]

    def timed(hook):
        def call(*args):
            began = time.thread_time()
            hook(*args)
            spent[0] += time.thread_time() - began

        return call

    hooks = ("before_backward", "after_backward", "before_step", "after_step", "before_collective")
    for observer in Runtime.current.observers:
        if type(observer).__module__.startswith("nbdist.rank.silent"):
            for name in hooks:
                setattr(observer, name, timed(getattr(observer, name)))

    torch.distributed.init_process_group("gloo")
    torch.manual_seed(int(os.environ["RANK"]))
    layers = [torch.nn.Linear(512, 512) for _ in range(12)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    steps, checks = [], []
    for _ in range(STEPS):
        began, spent[0] = time.thread_time(), 0.0
        model(torch.randn(192, 512)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        steps.append(time.thread_time() - began)
        checks.append(spent[0])
    return steps, checks


def judge_seconds(state) -> tuple[float, float]:
    """With nothing new, and with the rules run afresh, for a copy of rank 0 on every rank."""
    from dataclasses import replace

    from nbdist.diagnose.live.silent import SilentFaults, silent_verdicts

    state = replace(state, ranks=[replace(state.ranks[0], rank=rank) for rank in range(RANKS)])
    judge = SilentFaults()
    quiet = min(timeit.repeat(lambda: judge.review(state), number=1, repeat=5))
    return quiet, min(timeit.repeat(lambda: silent_verdicts(state), number=1, repeat=5))


def main() -> int:
    with core_of(nbdist.launch([__file__], nproc=2, device="cpu")) as cluster:
        cluster.resume()
        steps, checks = cluster.eval("times", [0])[0]
        quiet, afresh = judge_seconds(cluster.state)
    step, check = (statistics.median(times[SETTLED:]) for times in (steps, checks))
    print(f"a step: {step * 1e3:.1f} ms, of which checks {check * 1e6:.0f} µs ({check / step:.2%})")
    print(f"the first {SETTLED} steps: {sum(checks[:SETTLED]) * 1e3:.0f} ms of checks in all")
    print(f"judging {RANKS} ranks: {quiet * 1e3:.1f} ms; {afresh * 1e3:.0f} ms after a new note")
    return int(check / step > TARGET)


if __name__ == "__main__":
    if "RANK" in os.environ:
        times = train()
    else:
        sys.exit(main())
