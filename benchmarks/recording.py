"""The size of a long run's recording, and the time that it takes to write and to open.

    python -m benchmarks.recording [STEPS ...]

The events are made up, with random numbers, which compress worse than real ones. They come as from
8 ranks that take a second or a tenth of one for each step, and go through the real recorder.
"""

import sys
import tempfile
import time
from pathlib import Path

import nbdist
from nbdist.common.secrets import Secrets
from nbdist.protocol.run_events import Entry, RecordingEnded
from nbdist.protocol.verdict import Verdict
from nbdist.recording.writing import Recorder
from tests.unit.recording.runs import healthy_run

RANKS = 8
MOST_MB, MOST_SECONDS = 100, 5  # for 100,000 steps


def write(file, steps, seconds_per_step):
    """Returns the recorder's CPU time."""
    secrets = Secrets(["a-secret-value"])
    recorder, due, spent = Recorder(lambda: secrets, print), 0.0, 0.0
    recorder.write_to(file)
    for entry in healthy_run(steps, RANKS, seconds_per_step):
        began = time.process_time()
        recorder.hear(entry)
        if entry.time >= due:
            recorder.flush()
            due = entry.time + recorder.interval()
        spent += time.process_time() - began
    recorder.conclude(Entry(entry.time, 0, None, RecordingEnded(Verdict(outcome="ok", summary=""))))
    recorder.close_file()
    return spent


def measure(steps, seconds_per_step):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "run.nbdist")
        spent = write(file, steps, seconds_per_step)
        began = time.process_time()
        cluster = nbdist.open_run(file)
        opening = time.process_time() - began
        assert (cluster.why().outcome, cluster.state.ranks[-1].step) == ("ok", steps)
        megabytes, scale = file.stat().st_size / 1e6, steps / 100_000
    print(
        f"{steps:,} steps of {seconds_per_step} s: "
        f"{megabytes:.0f} MB ({megabytes / scale / MOST_MB:.0%} of the target), "
        f"opened in {opening:.1f} s ({opening / scale / MOST_SECONDS:.0%}), "
        f"written with {spent / (steps * seconds_per_step):.2%} of a core"
    )


if __name__ == "__main__":
    for steps in map(int, sys.argv[1:] or [100_000]):
        for seconds_per_step in (1.0, 0.1):
            measure(steps, seconds_per_step)
