"""nbdist's own work in a training step, and what the records of a long run cost the kernel.

Run it as `python benchmarks/step_cost.py`. Two runs differ by more than the 0.4% that is at stake,
so each rank times nbdist's hooks and its whole steps side by side, in CPU time.
"""

import argparse
import os
import random
import statistics
import sys
import time
import timeit
from collections import Counter
from dataclasses import replace

import psutil

import nbdist
from nbdist.api.cluster import core_of

STEPS, SETTLED = 90, 40  # by then the first steps are over, and the first credits are spent
TARGET = 0.0003  # seconds
MODELS = {"24 tensors": (12, 512, 192), "5,000 tensors": (2500, 8, 8)}  # layers, width, batch
RANKS = 1024
LONG_RUN = 1_000_000, 8  # steps and ranks
LONG_RUN_TARGET = 100 * 2**20


def time_hooks(spent: Counter) -> None:
    """The observers' hooks, the record of each collective, and the beginning of the forward."""
    from nbdist.rank.core.dispatch import CollectiveInterceptor
    from nbdist.rank.core.runtime import Runtime

    inner = [0.0]

    def timed(owner, method):
        hook, name = getattr(owner, method), f"{type(owner).__name__}.{method}"

        def call(*args):
            outer, inner[0], began = inner[0], 0.0, time.thread_time()
            try:
                return hook(*args)
            finally:
                seconds = time.thread_time() - began
                spent[name] += seconds - inner[0]
                inner[0] = outer + seconds

        setattr(owner, method, call)

    runtime = Runtime.current
    for method, observers in list(runtime.listeners.items()):
        if method.startswith(("before_", "after_", "batch_")):
            for observer in observers:
                timed(observer, method)
    timed(runtime.collectives, "record")
    timed(runtime.feature(CollectiveInterceptor), "_signature")
    timed(runtime.module_calls, "_tell")
    timed(runtime.stages, "count_step")


def train(count: int, width: int, batch: int) -> tuple[list[float], list[dict[str, float]]]:
    import torch

    spent: Counter = Counter()
    time_hooks(spent)
    torch.distributed.init_process_group("gloo")
    torch.manual_seed(int(os.environ["RANK"]))
    layers = [torch.nn.Linear(width, width) for _ in range(count)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    steps, hooks = [], []
    for _ in range(STEPS):
        began = time.thread_time()
        spent.clear()
        model(torch.randn(batch, width)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        steps.append(time.thread_time() - began)
        hooks.append(dict(spent))
    return steps, hooks


def judge_seconds(state) -> tuple[float, float]:
    """With nothing new, and with the rules run afresh, for a copy of rank 0 on every rank."""
    from nbdist.diagnose.live.silent import SilentFaults

    steps = replace(state.steps, ranks=dict.fromkeys(range(RANKS), state.steps.ranks[0]))
    ranks = [replace(state.ranks[0], rank=rank) for rank in range(RANKS)]
    state, judge = replace(state, ranks=ranks, steps=steps), SilentFaults()
    quiet = min(timeit.repeat(lambda: judge.review(state), number=1, repeat=5))
    return quiet, min(timeit.repeat(lambda: SilentFaults().review(state), number=1, repeat=5))


def long_run_bytes() -> int:
    """The most that the records ever take. They are made up, and no rank runs."""
    from nbdist.protocol.steps import StepRecord, Steps, StepTimes
    from nbdist.state.steps import StepHistory

    (steps, ranks), history, draw = LONG_RUN, StepHistory(), random.Random(0).random
    resident = psutil.Process().memory_info
    before = peak = resident().rss
    for first in range(1, steps, 1000):
        for rank in range(ranks):
            records = tuple(
                StepRecord(step, 1, draw(), draw(), draw(), 2**30 + step, 4096 + step, times)
                for step in range(first, first + 1000)
                if (times := StepTimes(*(draw() for _ in range(7))))
            )
            history.add(rank, Steps(records), ranks, {})
        peak = max(peak, resident().rss)
    return peak - before


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--by-hook", action="store_true", help="list the hooks, the dearest first")
    parser.add_argument("--long-run", action="store_true", help="also fold a million steps")
    options, missed = parser.parse_args(), False
    for name, model in MODELS.items():
        with core_of(nbdist.launch([__file__, *map(str, model)], nproc=2, device="cpu")) as cluster:
            cluster.resume()
            steps, hooks = cluster.eval("times", [0])[0]
            state = cluster.state
        own = [sum(spent.values()) for spent in hooks]
        step, usual = statistics.median(steps[SETTLED:]), statistics.fmean(own[SETTLED:])
        missed |= usual > TARGET
        print(
            f"{name}: {usual * 1e3:.2f} ms of a {step * 1e3:.0f} ms step ({usual / step:.2%}). "
            f"The first 10 steps take {sum(steps[:10]) / (sum(steps[:10]) - sum(own[:10])):.2f} x."
        )
        if options.by_hook:
            first, later = (sum(map(Counter, part), Counter()) for part in (hooks, hooks[SETTLED:]))
            for hook, seconds in later.most_common():
                each, before = seconds / (STEPS - SETTLED), first[hook] - seconds
                print(f"  {each * 1e6:5.0f} µs  {hook} (before that {before * 1e3:.0f} ms in all)")
    quiet, afresh = judge_seconds(state)
    print(f"Judging {RANKS} ranks: {quiet * 1e3:.1f} ms; {afresh * 1e3:.0f} ms after new steps")
    if options.long_run:
        peak = long_run_bytes()
        missed |= peak > LONG_RUN_TARGET
        print(f"{LONG_RUN[0]:,} steps on {LONG_RUN[1]} ranks: {peak / 2**20:.0f} MiB at the most")
    return int(missed)


if __name__ == "__main__":
    if "RANK" in os.environ:
        times = train(*map(int, sys.argv[1:]))
    else:
        sys.exit(main())
