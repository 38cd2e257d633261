"""What the sandbox adds to a trial.

    python benchmarks/sandbox.py

Two warm ranks run a script that writes one file, by turns with and without the sandbox. The time
includes mounting the overlays, joining them, and removing those of the trial before.
"""

import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from nbdist.cluster import LiveCore
from nbdist.launching import LaunchOptions, resolve
from nbdist.launching.sandbox import in_sandbox

MOST_SECONDS = 0.1
ROUNDS, TRIALS = 3, 10


def trial_seconds(cluster, spec):
    began = time.perf_counter()
    cluster.restart(spec=spec, wait=False)
    cluster.resume()
    assert cluster.state.status == "finished", cluster.why()
    return time.perf_counter() - began


def measure(folder):
    script = folder / "train.py"
    script.write_text(f"open({str(folder / 'last.pt')!r}, 'w')")
    plain = resolve([str(script)], LaunchOptions(nproc=2, device="cpu", warm=True))
    sandboxed = in_sandbox(plain, folder)
    without, within = [], []
    with LiveCore(plain) as first, LiveCore(sandboxed) as second:
        print(*second.first_notices())
        for _ in range(ROUNDS):
            without += [trial_seconds(first, plain) for _ in range(TRIALS)]
            within += [trial_seconds(second, sandboxed) for _ in range(TRIALS)]
    return median(without), median(within)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        without, within = measure(Path(scratch))
    added = within - without
    print(f"{without:.3f} s without the sandbox and {within:.3f} s in it: {added:+.3f} s")
    print(f"{added / MOST_SECONDS:.0%} of the {MOST_SECONDS} s that it may take")
    sys.exit(added > MOST_SECONDS)
