"""The wait for the GPU memory of ranks that were killed."""

import pytest

from nbdist.node.release import Release
from nbdist.protocol.events import Sampled
from nbdist.protocol.records import Gpu, GpuProcess, RankMemory

GIB = 2**30
RANK = RankMemory(gpu="GPU-0", reserved=9 * GIB)


def reading(gib, *pids):
    processes = tuple(GpuProcess(pid, None) for pid in pids)
    return Sampled(0, 0, {}, (Gpu(0, "GPU-0", used=gib * GIB, processes=processes),))


@pytest.mark.parametrize("listed", [[100], [77001], []], ids=["host", "container", "WSL"])
@pytest.mark.parametrize("others", [2, 20], ids=["steady", "a neighbour has grown"])
def test_it_lasts_until_the_memory_is_back(listed, others):
    release = Release({100}, [RANK], reading(2), reading(others + 10, *listed))
    assert release.expected
    assert not release.is_over(reading(others + 10, *listed))
    assert release.is_over(reading(others))


def test_the_last_reading_may_be_from_before_the_rank_took_its_memory():
    release = Release({100}, [RANK], reading(2), reading(2))
    assert not release.is_over(reading(12, 77001))
    assert release.is_over(reading(2))


def test_ranks_that_were_on_no_gpu_are_not_waited_for():
    assert not Release({100}, [], reading(2), reading(30, 77001)).expected
