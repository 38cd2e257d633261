import textwrap

import msgspec
import pytest
from IPython.core.interactiveshell import InteractiveShell

from nbdist.errors import NbdistError, RankError
from nbdist.magics import register
from nbdist.operations.compare import compare_ranks
from nbdist.views.compare import comparison_html, comparison_text
from tests.support import CHOOSE_DEVICE, launch, need_gpus, write_script

IMPORTS = "import argparse, os\nimport torch, torch.distributed as dist\n"
SCRIPT = """
    dist.init_process_group(backend)
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8)).to(device)
    model[0].bias.data.zero_()
    big = torch.zeros(5_000_000, device=device)
    if rank == 1:
        model[0].bias.data[3] = 0.25
        big[17], big[4_999_999] = 0.5, -2.0
    breakpoint()
    if rank == 2:
        os._exit(3)
    if rank == 0:
        dist.recv(big, 1)
"""


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    source = IMPORTS + CHOOSE_DEVICE + textwrap.dedent(SCRIPT)
    return write_script(tmp_path_factory.mktemp("compare"), source)


@pytest.fixture(scope="module")
def cluster(script, device):
    need_gpus(device, 3)
    with launch(script, nproc=3, device=device) as cluster:
        cluster.resume()
        cluster.wait_for(lambda state: all(rank.phase == "paused" for rank in state.ranks))
        yield cluster


def ranks_of(comparison):
    return [group.ranks for group in comparison.groups]


@pytest.mark.parametrize(
    "expression", ["torch.empty(3, device='meta')", "{'state': object()}", "iter([rank])"]
)
def test_what_cannot_be_read_is_not_called_the_same(cluster, expression):
    comparison = compare_ranks(cluster, expression)
    assert not comparison.same
    assert comparison_text(comparison).startswith(f"? {expression} could not be read")


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("rank > 0", [[1, 2], [0]]),
        ("model[0].weight", [[0, 1, 2]]),
        ("object()", [[0, 1, 2]]),
        ("set('abcdefgh')", [[0, 1, 2]]),
        ("dict(a=1, b=2) if rank else dict(b=2, a=1)", [[0, 1, 2]]),
        ("[0] * 1000 + [rank // 2]", [[0, 1], [2]]),
        ("torch.full([3], float('nan'), device=device)", [[0, 1, 2]]),
        ("torch.eye(3, device=device).t() if rank else torch.eye(3)", [[0, 1, 2]]),
        ("torch.zeros(2, 3) if rank else torch.zeros(3, 2)", [[1, 2], [0]]),
        ("big[:9].to(torch.bfloat16 if rank else torch.float16)", [[1, 2], [0]]),
        ("(torch.arange(9999) == 5000 * (rank == 1)).numpy()", [[0, 2], [1]]),
        ("(torch.eye(3) * (rank == 1)).to_sparse()", [[0, 2], [1]]),
        ("torch.empty(4, device='meta'), torch.empty(0), {}", [[0, 1, 2]]),
        ("torch.optim.SGD(model.parameters(), lr=1 + rank // 2)", [[0, 1], [2]]),
    ],
)
def test_groups_ranks_by_value(cluster, expression, expected):
    assert ranks_of(compare_ranks(cluster, expression)) == expected


def test_names_the_tensor_of_a_module_that_differs(cluster, device):
    need_gpus(device, 3, shared=False)
    majority, stray = compare_ranks(cluster, "model").groups
    devices = {"cpu": ["cpu"], "cuda": ["cuda:0", "cuda:2"]}[device]
    assert (majority.ranks, majority.devices, majority.differences) == ([0, 2], devices, [])
    assert [(d.path, d.largest) for d in stray.differences] == [("0.bias", 0.25)]


def test_the_difference_is_exact_and_the_tensor_stays_on_its_rank(cluster):
    sizes = []
    cluster.listen(lambda entry: sizes.append(len(msgspec.msgpack.encode(entry.event))))
    assert compare_ranks(cluster, "big").groups[1].largest_difference == 2.0
    assert 0 < sum(sizes) < 50_000


def test_nested_values_nans_and_missing_keys(cluster):
    expression = (
        "{'args': argparse.Namespace(lr=1.0 + (rank == 2), **({'extra': 1} if rank == 2 else {})),"
        " 'batch': [torch.tensor([1.0, float('nan') if rank == 2 else 0.0], device=device)]}"
    )
    stray = compare_ranks(cluster, expression).groups[1]
    assert (stray.ranks, stray.nans) == ([2], 1)
    found = {d.path: (d.value, d.expected, d.largest) for d in stray.differences}
    assert found["args.lr"] == ("2.0", "1.0", 1.0)
    assert found["args.extra"] == ("1", "absent", None)
    assert found["batch.0"][0] == "[2] float32 = 1, nan, 1 NaN"


def test_dtensors_are_read_without_a_collective(cluster):
    cluster.execute(
        "from torch.distributed.device_mesh import DeviceMesh\n"
        "from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor\n"
        "mesh = DeviceMesh(device.type, mesh=[0, 1, 2])\n"
        "split = distribute_tensor(torch.arange(30.0), mesh, [Shard(0)])\n"
        "whole = DTensor.from_local(torch.full([9], rank // 2 * 1.5), mesh, [Replicate()])"
    )
    issued = [dict(rank.issued) for rank in cluster.state.ranks]
    split = compare_ranks(cluster, "split")
    assert "[30] float32 Shard(dim=0)" in comparison_text(split)
    assert "shards are meant to differ" in split.notes[0]
    assert compare_ranks(cluster, "whole").groups[1].largest_difference == 1.5
    assert [rank.issued for rank in cluster.state.ranks] == issued


def test_errors_on_some_ranks_or_all(cluster):
    comparison = compare_ranks(cluster, "2 // rank > 0")
    assert (ranks_of(comparison), comparison.same) == ([[1, 2]], False)
    assert comparison.errors[0].startswith("ZeroDivisionError")
    with pytest.raises(RankError, match="ranks 0-2: NameError"):
        compare_ranks(cluster, "nothing")
    with pytest.raises(NbdistError, match="not a Python expression"):
        compare_ranks(cluster, "x = 1")


def test_values_stay_text_in_html(cluster):
    html = comparison_html(compare_ranks(cluster, "{'<i>': '<script>' * rank}"))
    assert "&lt;script&gt;" in html
    assert "<script>" not in html
    assert "<i>" not in html


def test_the_magic_leaves_braces_alone(cluster, capsys, monkeypatch):
    monkeypatch.setattr("nbdist.api.runs._current", cluster)
    shell = InteractiveShell(user_ns={"rank": 7})
    register(shell)
    shell.run_line_magic("dist_compare", "{rank}")
    shell.run_line_magic("dist_compare", "model")
    printed = capsys.readouterr().out
    assert "≠ {rank} has 3 different values." in printed
    assert "largest difference from ranks 0, 2" in printed
    assert "0.bias" in printed


def test_works_with_one_rank_blocked_and_one_dead(cluster):
    """Last, since it moves the ranks."""
    cluster.resume()
    cluster.wait_for(lambda state: 0 in state.waiting and not state.ranks[2].alive)
    comparison = compare_ranks(cluster, "model")
    assert (ranks_of(comparison), comparison.errors) == ([[0], [1]], {2: "gone"})
    assert comparison.groups[1].largest_difference == 0.25
