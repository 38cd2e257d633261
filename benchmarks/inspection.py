"""How long `nbdist inspect` takes for 8 ranks that hang under torchrun.

    python -m benchmarks.inspection

It is the time of the whole command, of which 3 s are spent watching.
"""

import json
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

from tests.integration.inspection.conftest import JOBS, Job, started
from tests.support import TORCHRUN, run_command

RANKS, RUNS, MAX_SECONDS = 8, 5, 5.0


def measure(pid: int) -> float:
    began = time.monotonic()
    done = run_command("inspect", "--json", pid)
    if json.loads(done.stdout)["ranks"] != [1]:
        sys.exit(f"The culprit was missed: {done.stderr}")
    return time.monotonic() - began


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        command = [*TORCHRUN, f"--nproc-per-node={RANKS}", JOBS, "uneven_batches", folder]
        with started(command) as launcher:
            Job(Path(folder), RANKS).hang()
            before = resource.getrusage(resource.RUSAGE_CHILDREN)
            seconds = statistics.median(measure(launcher.pid) for _ in range(RUNS))
            after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu = (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime) / RUNS
    print(f"{RANKS} ranks: {seconds:.1f} s, with {cpu:.1f} s of CPU time")
    return int(seconds >= MAX_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
