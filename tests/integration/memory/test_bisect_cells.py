"""Searches that rerun a cell on live ranks."""

from pathlib import Path

import pytest
from IPython.core.interactiveshell import InteractiveShell

import nbdist
from nbdist import NbdistError
from nbdist.launching import LaunchOptions, resolve
from nbdist.magics.bisect import BisectMagics
from nbdist.operations.memory import memory_report
from tests.support import TORCH_FROM_2_16, launch

SCRIPT = Path(__file__).with_name("bisected.py")
MIB = 2**20
CELL = "scratch = train_step(size)"

FINGERPRINT = """
import hashlib, random
def fingerprint():
    tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters())]
    tensors += [value for state in optimizer.state.values() for value in state.values()]
    with torch.utils._python_dispatch._disable_current_modes():
        tensors += [torch.get_rng_state()]
        tensors += [torch.cuda.get_rng_state()] if on_gpu else []
        shards = [getattr(t, "_local_tensor", t) for t in tensors if t is not None]
        raw = [shard.cpu().numpy().tobytes() for shard in shards]
    rest = len(raw), random.getstate(), schedule.state_dict(), optimizer.param_groups[0]["lr"]
    return hashlib.sha1(b"".join(raw) + repr(rest).encode()).hexdigest()
"""


@pytest.fixture(scope="module")
def ranks(device):
    with launch(SCRIPT, warm=True, device=device) as cluster:
        yield cluster


def start(cluster, wrap, limits, stage):
    """A GPU gets more: its allocator takes 20 MiB at a time, and holds cuBLAS's workspaces."""
    device = cluster.spec.device
    more = 24 * MIB if device == "cuda" else 0
    limits = {rank: limit + more for rank, limit in limits.items()}
    options = LaunchOptions(nproc=2, device=device, warm=True, memory_limits=limits)
    cluster.restart(stage, spec=resolve([str(SCRIPT), "--wrap", wrap], options))


def peaks_of(cluster):
    return [(own.peak_bytes, own.peak) for own in memory_report(cluster).ranks.values()]


def final_losses(cluster):
    cluster.resume()
    return cluster.eval("losses")


@pytest.mark.parametrize(("wrap", "stage"), [("ddp", "first_backward"), ("fsdp", "optimizer_step")])
def test_one_small_rank_hangs_nobody_and_training_goes_on_unchanged(ranks, wrap, stage):
    limits = {0: 256 * MIB, 1: 11 * MIB}
    start(ranks, wrap, limits, stage)
    undisturbed = final_losses(ranks)

    start(ranks, wrap, limits, stage)
    assert not ranks.execute(FINGERPRINT).errors
    before, peaks = ranks.eval("fingerprint()"), peaks_of(ranks)
    search = nbdist.bisect("size=1..256", cell=CELL)
    assert search.status == "done", search.findings()
    assert peaks_of(ranks) == peaks
    fits, trials = search.fits, len(search.trials)
    # A GPU's memory grows in jumps, so just beyond the boundary a size may fit again.
    near = range(1, fits + 3) if ranks.spec.device == "cpu" else (1, fits, fits + 1)
    far = 2 * fits
    if ranks.spec.device == "cuda" and TORCH_FROM_2_16:  # there, even that one fits
        far = 4 * fits
    # The far one cannot get through the forward, and at 256 the batch alone is too large.
    for size in sorted({*near, search.recommended, far, 256}):
        search.try_value(size)
    exhaustive = search.wait().trials[trials:]
    assert all(trial.outcome == ("ok" if trial.value <= fits else "oom") for trial in exhaustive)
    assert {tuple(trial.ranks) for trial in exhaustive} == {(), (1,)}
    assert {trial.stage for trial in exhaustive} >= {"forward"}
    roomy = next(trial.usage[1] for trial in exhaustive if trial.value == search.recommended)
    assert roomy.peak <= 0.9 * roomy.limit
    first, again = (trial for trial in search.trials if trial.value == fits)
    assert first.usage[1].profile == again.usage[1].profile  # no trial leaves memory to the next

    assert ranks.eval("fingerprint()") == before
    assert ranks.eval("{'size', 'scratch'} & set(globals())") == [set(), set()]
    assert final_losses(ranks) == undisturbed


KEPT_BY_HAND = """
import collections, itertools, numpy
ema = {name: weight.detach().clone() for name, weight in model.named_parameters()}
history, total = [0.5], torch.zeros((), device=device)
counts, batches = numpy.zeros(2), itertools.count()
class Meter:
    made = 0
    def __init__(self):
        self.last = collections.deque([1], maxlen=2)
    def add(self, value):
        Meter.made += 1
        self.last.append(value)
        self.latest = value
meter = Meter()
def by_hand():
    return repr([[w.sum() for w in ema.values()], history, total, counts, vars(meter), Meter.made])
"""
CHANGING = """
history.append(train_step(1))
for name, weight in model.named_parameters():
    ema[name].data.lerp_(weight.data, 0.1)
total += model.module(torch.ones(size, 64, 256, device=device)).sum()
counts[0] += next(batches)
meter.add(size)
"""


def test_changes_in_place_are_undone_or_reported_and_an_unused_value_is_noticed(ranks):
    start(ranks, "ddp", {None: 64 * MIB}, "optimizer_step")
    assert not ranks.execute(KEPT_BY_HAND).errors
    before = ranks.eval("by_hand()")
    assert (
        nbdist.bisect("unused=1..2", cell="train_step(1)")
        .findings()[0]
        .startswith("unused had no effect")
    )
    search = nbdist.bisect("size=1..2", cell=CHANGING)
    assert search.findings()[0].startswith("Everything fits")
    assert ranks.eval("by_hand()") == before
    (notice,) = search._core.notices
    assert notice.startswith("Not restored after a trial: `batches` is an iterator")


def test_an_error_on_one_rank_stops_the_search_and_frees_the_others(ranks):
    start(ranks, "ddp", {None: 64 * MIB}, "optimizer_step")
    cell = "assert dist.get_rank() == 0, 'no data here'\ntrain_step(args.batch_size)"
    search = nbdist.bisect("args.batch_size=2..8", cell=cell)
    assert (search.status, search.fails, search.verdict.ranks) == ("failed", None, [1])
    assert "no data here" in search.verdict.summary
    assert ranks.eval("args.batch_size") == [1, 1]
    assert len(final_losses(ranks)[0]) == 4


@pytest.mark.parametrize("device", ["cpu"], indirect=True, scope="session")
@pytest.mark.parametrize(
    ("limits", "stage", "complaint"),
    [({}, "optimizer_step", "--memory-limit"), ({None: 64 * MIB}, "first_forward", "%dist_step")],
)
def test_a_search_that_could_do_harm_is_refused(ranks, limits, stage, complaint):
    start(ranks, "ddp", limits, stage)
    with pytest.raises(NbdistError, match=complaint):
        nbdist.bisect("size=1..8", cell=CELL)


def test_the_magic_can_be_stopped_in_the_middle_of_a_trial(ranks):
    start(ranks, "ddp", {None: 64 * MIB}, "optimizer_step")
    assert not ranks.execute(FINGERPRINT).errors
    before = ranks.eval("fingerprint()")
    endless = "import time; train_step(size); print('stepped', flush=True); time.sleep(999)"
    search = BisectMagics(InteractiveShell()).dist_bisect("size=1..8 --background", endless)
    ranks.wait_for(lambda state: all("stepped" in rank.output.lines() for rank in state.ranks))
    search.stop()
    assert (search.status, search.trials) == ("stopped", ())
    assert ranks.eval("fingerprint()") == before
