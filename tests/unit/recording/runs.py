"""The events of a made-up run, and their way into a file."""

import random

from nbdist.common.secrets import Secrets
from nbdist.diagnose.live import verdict_so_far
from nbdist.protocol import events as ev
from nbdist.protocol import run_events as run
from nbdist.protocol.records import Collective, Frame, RankMemory
from nbdist.protocol.steps import ReplicaReading, StepRecord, Steps, StepTimes
from nbdist.recording.writing import Recorder
from nbdist.state import replay

WHERE = Frame("/project/train.py", 65, "train", "loss.backward()", user=True)


def healthy_run(steps, ranks=2, seconds_per_step=0.25):
    """As ranks report it: about once a second, with a progress bar and a line for each step."""
    numbers = random.Random(0)
    yield run.Entry(
        0, 0, None, run.RunStarted("train.py", "", "cpu", ranks, run.Abilities(), False)
    )
    yield run.Entry(0, 0, None, ev.Joined("host", 1, "0"))
    for rank in range(ranks):
        yield run.Entry(0, 0, rank, ev.Resumed())
    each = max(1, round(1 / seconds_per_step))
    for first in range(1, steps + 1, each):
        batch, now = range(first, min(first + each, steps + 1)), first * seconds_per_step
        for rank in range(ranks):
            yield run.Entry(
                now, 0, rank, Steps(tuple(_record(n, numbers) for n in batch), (WHERE,))
            )
            calls = tuple(Collective("0", n, "all_reduce", ((321,),), where=WHERE) for n in batch)
            memory = RankMemory(resident=numbers.randrange(2**30))
            yield run.Entry(now, 0, rank, ev.RankStatus(WHERE, batch[-1], memory, calls))
        text = "".join(f"\r{n}/{steps}\rstep {n} loss {numbers.random():.4f}\n" for n in batch)
        yield run.Entry(now, 0, 0, ev.Output(text))
        resident = {rank: numbers.randrange(2**30) for rank in range(ranks)}
        yield run.Entry(now, 0, None, ev.Sampled(2**34, 2**33, resident))
    for rank in range(ranks):
        yield run.Entry(steps * seconds_per_step, 0, rank, ev.Finished())


def _record(step, numbers):
    loss, norm, *seconds = (numbers.random() for _ in range(9))
    replica = ReplicaReading("0", step, 1, step**3, True)
    return StepRecord(step, 1, loss, norm, 1e-4, 2**30, 512, StepTimes(*seconds), replica=replica)


def record(file, entries, *, every=lambda recorder: 1.0, secrets=None):
    """Returns the state that these events give without a recording, and what the user was told."""
    entries, told, secrets = list(entries), [], secrets or Secrets()
    recorder, due = Recorder(lambda: secrets, told.append), 0.0
    recorder.write_to(file)
    for entry in entries:
        recorder.hear(entry)
        if entry.time >= due:
            recorder.flush()
            due = entry.time + every(recorder)
    state = replay(entries)
    recorder.conclude(run.Entry(state.now, 0, None, run.RecordingEnded(verdict_so_far(state))))
    recorder.close_file()
    recorder.tell_problems()
    return state, told
