"""Real jobs that hang or only seem to, judged from their processes and from their dumps."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import nbdist
from tests.integration.inspection.conftest import JOBS, on_the_cpu
from tests.oldest import OLDEST_TORCH
from tests.support import TORCH_FROM_2_16, marked_line

MISMATCH, TIMEOUT = "collective-mismatch", "collective-timeout"

# The cause and the culprits. The line is marked in jobs.py.
HANGS = {
    "extra_barrier": (MISMATCH, [1]),
    "uneven_batches": (MISMATCH, [1]),
    "held_lock": (TIMEOUT, [1]),
    "other_collective": (MISMATCH, [1]),
    "skipped_step": (MISMATCH, [1]),
    "evaluation_on_rank_0": (MISMATCH, [0]),
    "sharded_save_on_rank_0": (MISMATCH, [0]),
    "long_sleep": (TIMEOUT, [0]),
    "stuck_worker": (TIMEOUT, [1]),
    "early_exit": (MISMATCH, [1]),
    "both_receive": (MISMATCH, []),
}
# What the dumps say where that is less. They have no call that is yet to connect, nor gloo's recv.
IN_DUMPS = {"early_exit": (TIMEOUT, [1]), "both_receive": (None, [])}
WORKING = ["slow_step", "slow_gpu", "fast_loop", "slow_loading", "slow_save", "compiling"]


def halves(names, core):
    return [names[:core], pytest.param(names[core:], marks=pytest.mark.exhaustive)]


def for_each(names, examine):
    """A job that hangs takes no CPU time, so several are watched at once."""
    with ThreadPoolExecutor(4) as pool:
        return dict(zip(names, pool.map(examine, names), strict=True))


@pytest.mark.parametrize("names", halves(list(HANGS), 3), ids=["common", "others"])
def test_a_hang_gets_its_culprit_from_the_processes_and_from_the_dumps(forks, device, names):
    has_dumps = device == "cuda" or not OLDEST_TORCH  # that has no flight recorder for gloo

    def examine(name):
        with forks.job(name) as job:
            live = job.hang()
            found = {"live": (live.outcome, live.cause, live.ranks, live.location.line)}
            if has_dumps:
                dumped = nbdist.explain(*job.dumps())
                as_json = nbdist.explain(*job.folder.glob("*.json"))
                found |= {"dumps": (dumped.cause, dumped.ranks), "json": as_json.cause}
        return found

    def expected(name):
        live = {"live": ("hung", *HANGS[name], marked_line(JOBS, f"# <- {name}"))}
        dumped = IN_DUMPS.get(name, HANGS[name])
        if name == "both_receive" and device == "cuda" and TORCH_FROM_2_16:  # it records them all
            dumped = (MISMATCH, [0, 1])
        return live | {"dumps": dumped, "json": dumped[0]} if has_dumps else live

    assert for_each(names, examine) == {name: expected(name) for name in names}


@pytest.mark.parametrize("names", halves(WORKING, 2), ids=["common", "others"])
def test_a_working_job_is_not_called_hung(forks, names):
    def examine(name):
        with forks.job(name) as job:
            return nbdist.inspect_job(job.pids[1], seconds=1)

    verdicts = for_each(names, examine)
    assert {name: v.summary for name, v in verdicts.items() if v.outcome != "ok"} == {}


@on_the_cpu
def test_locals_that_differ_are_shown_and_several_jobs_get_a_choice(forks):
    with forks.job("other_collective", size=3) as job, forks.job("stuck_worker") as other:
        verdict = job.hang()
        with pytest.raises(nbdist.NbdistError, match="There are 2 jobs") as refusal:
            nbdist.inspect_job(forks.pid)
    assert verdict.ranks == [1]
    assert "`odd` is False on ranks 0, 2, True on rank 1" in verdict.evidence
    assert "hf_6666" not in str(verdict)
    assert f"{job.pids[0]}  ranks 0-2: " in str(refusal.value)
    assert f"{other.pids[0]}  ranks 0-1: " in str(refusal.value)


@on_the_cpu
def test_dumps_are_read_by_their_folder_and_with_a_log(forks, tmp_path):
    with forks.job("held_lock") as job:
        job.hang()
        dumps = job.dumps()
    with pytest.raises(nbdist.NbdistError, match="are of one rank"):
        nbdist.explain(job.folder)
    for file in job.folder.glob("*.json"):
        file.unlink()
    assert nbdist.explain(job.folder).ranks == [1]
    assert nbdist.explain(dumps[0]).cause == "insufficient-evidence"

    both = nbdist.explain(job.folder, text="OSError: [Errno 28] No space left on device\n")
    assert [both.cause, both.also[0].cause] == ["disk-full", TIMEOUT]

    (tmp_path / "trace_0").write_bytes(dumps[0].read_bytes()[:-40])
    with pytest.raises(nbdist.NbdistError, match=r"trace_0 is not a whole .* cut off"):
        nbdist.explain(tmp_path / "trace_0", dumps[1])
