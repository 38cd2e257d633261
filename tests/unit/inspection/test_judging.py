"""Readings that the machine of the tests cannot give: other machines, busy GPUs, NCCL's report."""

from dataclasses import replace

import pytest

from nbdist.diagnose.outside.processes import judge_processes
from nbdist.diagnose.outside.readings import JobReading, RankReading, RasReading, Usage
from nbdist.inspection.jobs import _identity
from nbdist.inspection.watching import _gpu_use
from nbdist.protocol.records import Collective, Frame, Gpu, GpuProcess, Stack

ITEM = Frame("/project/train.py", 30, "train", "print(loss.item())", user=True)
ALL_REDUCE = Collective(
    "", 0, "all_reduce", where=Frame("/project/train.py", 29, "train", user=True)
)


def waiting(rank, **changes):
    reading = RankReading(rank, 100 + rank, [Stack("MainThread", (ITEM,))], queued=ALL_REDUCE)
    usual = {"usage": Usage(cpu=1.0), "on_nccl": True, "gpu": "stands still"}
    return replace(reading, **usual | changes)


def judged(*ranks, world_size=None, **more):
    return judge_processes(JobReading(list(ranks), 3, world_size or len(ranks), **more))


@pytest.mark.parametrize(
    ("gpu", "outcome"),
    [
        ("computes", "ok"),
        ("may compute", "suspect"),
        ("unknown", "suspect"),
        ("stands still", "hung"),
    ],
)
def test_ranks_in_one_line_are_hung_only_if_their_gpus_stand_still(gpu, outcome):
    assert judged(waiting(0), waiting(1, gpu=gpu)).outcome == outcome


def test_a_gpu_is_known_by_the_use_of_its_memory():
    def gpu(index, share):
        return Gpu(
            index, utilisation=100, memory_utilisation=share, processes=(GpuProcess(index, 1),)
        )

    gpus = [gpu(0, 0), gpu(1, 40), gpu(2, None)]
    uses = [_gpu_use(gpus, pid) for pid in range(4)]
    assert uses == ["stands still", "computes", "unknown", "may compute"]


def test_ranks_on_other_machines_leave_it_open():
    verdict = judged(waiting(0), waiting(1), world_size=4)
    assert (verdict.outcome, verdict.ranks) == ("suspect", [])
    assert "Ranks 2-3 are on another machine, or under another launcher" in verdict.evidence


def test_a_rank_that_has_died_is_named():
    verdict = judged(waiting(0), waiting(1), world_size=3, ended=(2,))
    assert (verdict.outcome, verdict.ranks) == ("hung", [2])
    assert "Rank 2: ended; its process is gone" in verdict.evidence


@pytest.mark.parametrize(
    ("test", "named"),
    [("rank != 1", 1), ('os.environ["RANK"] == "2"', 2), ("local_rank == -1 or rank == 0", 0)],
)
def test_the_rank_that_an_earlier_if_singles_out_is_named(test, named):
    branch = Frame("/project/train.py", 20, "train", f"if {test}:", user=True)
    assert judged(*(waiting(rank, one_sided=branch) for rank in range(3))).ranks == [named]


def test_a_counter_or_nccls_counts_show_who_is_out_of_step():
    ranks = [waiting(rank, variables={"step": step}) for rank, step in enumerate("776")]
    assert judged(*ranks).ranks == [2]
    ras = RasReading(problems=("Rank 1 has launched up to operation 6",), pids=frozenset({101}))
    verdict = judged(waiting(0), waiting(1), waiting(2), ras=ras)
    assert verdict.ranks == [1]
    assert "NCCL RAS: Rank 1 has launched up to operation 6" in verdict.evidence


def test_ras_that_names_every_rank_blames_none():
    ras = RasReading(problems=("different counts",), pids=frozenset({100, 101}))
    assert judged(waiting(0), waiting(1), ras=ras).ranks == []


def test_a_wait_for_the_disk_may_be_a_save():
    save = Stack("MainThread", (Frame("/project/train.py", 50, "save", "os.fsync(fd)", user=True),))
    verdict = judged(waiting(0, stacks=[save], usage=Usage(), waits_for_disk=True), waiting(1))
    assert (verdict.outcome, verdict.confidence) == ("suspect", "unknown")


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4", (5, 8, range(4, 8))),
        ("RANK=1 WORLD_SIZE=2 SLURM_PROCID=0 SLURM_NTASKS=4", (1, 2, range(0))),
        ("SLURM_PROCID=3 SLURM_NTASKS=4", (3, 4, range(0))),
        ("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2", (1, 2, range(0))),
        ("LOCAL_RANK=1 NODE_RANK=0 WORLD_SIZE=2", (1, 2, range(0))),
        ("SLURM_PROCID=0 SLURM_NTASKS=1", None),
        ("RANK=-1 WORLD_SIZE=2", None),
        ("RANK=0 WORLD_SIZE=99999999999", None),
    ],
)
def test_a_rank_is_known_by_its_launchers_variables(variables, expected):
    identity = _identity(dict(word.split("=") for word in variables.split()))
    assert (identity and identity[1:4]) == expected
