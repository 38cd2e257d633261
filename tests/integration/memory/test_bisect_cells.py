"""Searches that rerun a cell on live ranks."""

from pathlib import Path

import pytest
from IPython.core.interactiveshell import InteractiveShell

import nbdist
from nbdist import NbdistError
from nbdist.launching import LaunchOptions, resolve
from nbdist.magics.bisect import BisectMagics
from tests.support import launch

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
    before = ranks.eval("fingerprint()")
    search = nbdist.bisect("size=1..256", cell=CELL)
    assert search.status == "done", search.findings()
    fits, trials = search.fits, len(search.trials)
    # A GPU's memory grows in jumps, so just beyond the boundary a size may fit again.
    near = range(1, fits + 3) if ranks.spec.device == "cpu" else (1, fits, fits + 1)
    # Twice the boundary cannot get through the forward, and at 256 the batch alone is too large.
    for size in sorted({*near, 2 * fits, 256}):
        search.try_value(size)
    exhaustive = search.wait().trials[trials:]
    assert all(trial.outcome == ("ok" if trial.value <= fits else "oom") for trial in exhaustive)
    assert {tuple(trial.ranks) for trial in exhaustive} == {(), (1,)}
    assert {trial.stage for trial in exhaustive} >= {"forward"}
    first, again = (trial for trial in search.trials if trial.value == fits)
    assert first.usage[1].profile == again.usage[1].profile  # no trial leaves memory to the next

    assert ranks.eval("fingerprint()") == before
    assert ranks.eval("{'size', 'scratch'} & set(globals())") == [set(), set()]
    assert final_losses(ranks) == undisturbed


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
