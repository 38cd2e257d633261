import pytest

from nbdist.machine.visibility import visible_gpus
from nbdist.protocol.records import Gpu

GPUS = [Gpu(index, uuid) for index, uuid in enumerate(["GPU-8932a", "GPU-8932b", "GPU-77"])]


@pytest.mark.parametrize(
    ("value", "indices", "problem"),
    [
        (None, [0, 1, 2], None),
        ("2,1", [2, 1], None),
        ("0,1,", [0, 1], None),
        ("1gpu2, 2x", [1, 2], None),
        ("GPU-7,GPU-8932b", [2, 1], None),
        ("", [], "hides every GPU"),
        ("-1", [], "hides every GPU"),
        ("0,2,-1,1", [0, 2], "no GPU -1"),
        ("0,3,1", [0], "no GPU 3"),
        ("0,0", [], "twice"),
        ('"0,1"', [], "not a GPU's number"),
        ("GPU-7,GPU-8932", [2], "several GPUs"),
    ],
)
def test_the_grammar(value, indices, problem):
    visible = visible_gpus(value, GPUS)
    assert [gpu.index for gpu in visible.gpus] == indices
    assert problem in visible.problem if problem else visible.problem is None


def test_mig_instances_count():
    assert visible_gpus("MIG-aa,MIG-bb", GPUS).count == 2


def test_a_denied_gpu_has_no_number():
    denied = Gpu(0, unavailable={"uuid": "Insufficient Permissions"})
    assert visible_gpus("0", [denied, GPUS[1]]).gpus == (GPUS[1],)
