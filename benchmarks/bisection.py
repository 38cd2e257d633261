"""How many trials a search takes, against doubling and halving.

    python benchmarks/bisection.py

Every search is real: two CPU ranks train a small transformer under a limit. Doubling and halving
needs only the boundary, so its trials are counted rather than run. The search is also replayed on
the peaks alone, which is all that it has when the trials' profiles do not line up.
"""

import sys
import tempfile
from pathlib import Path
from statistics import median

import nbdist
from nbdist.bisection.strategy import next_value
from nbdist.bisection.trial import Trial, bracket
from nbdist.protocol.trials import Usage

MAX_MEDIAN = 5
LOW, HIGH = 1, 256
LIMITS_MIB = (72, 85, 100, 130, 170, 230, 310, 420, 560)

SCRIPT = """
import sys, torch, torch.distributed as dist
from torch import nn

batch_size = int(sys.argv[2])
dist.init_process_group("gloo")
layers = [nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(2)]
model = nn.Sequential(nn.Embedding(8000, 128), *layers, nn.Linear(128, 8000))
model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
while True:
    tokens = torch.randint(8000, (batch_size, 24))
    nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def doubling_and_halving(boundary):
    fits, fails, trials = LOW - 1, HIGH + 1, 0
    while fails - fits > 1:
        value = min(max(2 * fits, LOW), HIGH) if fails > HIGH else (fits + fails) // 2
        fits, fails = (value, fails) if value <= boundary else (fits, value)
        trials += 1
    return trials


def on_peaks_alone(search):
    """Peaks between the measured ones follow from the profiles, which grow in line."""
    first, second = [trial for trial in search.trials if trial.outcome == "ok"][:2]
    points = list(zip(first.usage[0].profile, second.usage[0].profile, strict=True))
    limit, trials = first.usage[0].limit, []
    while (value := next_value(LOW, HIGH, trials)) is not None:
        along = (value - first.value) / (second.value - first.value)
        peak = round(max(start + along * (end - start) for start, end in points))
        trials.append(Trial(value, "ok" if peak <= limit else "oom", [Usage(peak, limit)]))
    assert bracket(trials) == (search.fits, search.fails)
    return len(trials)


def counts(script):
    for limit in LIMITS_MIB:
        span, size = f"batch_size={LOW}..{HIGH}", f"{limit}MiB"
        search = nbdist.bisect(span, [script], nproc=2, device="cpu", memory_limit=size)
        row = len(search.trials), on_peaks_alone(search), doubling_and_halving(search.fits)
        print(f"{size:>8} {search.fits:5} {row[0]:7} {row[1]:12} {row[2]:9}", flush=True)
        yield row


if __name__ == "__main__":
    print("   limit  fits  guided  peaks alone  doubling")
    with tempfile.TemporaryDirectory() as scratch:
        script = Path(scratch, "train.py")
        script.write_text(SCRIPT)
        guided, peaks, doubling = map(median, zip(*counts(str(script)), strict=True))
    print(f"  median {guided:13} {peaks:12} {doubling:9}")
    sys.exit(0 if guided <= MAX_MEDIAN else 1)
